#include "halfstep/apps/ranks.h"

#include <cmath>

#include "halfstep/autograd/raw.h"
#include "halfstep/core/check.h"

namespace halfstep::app {

Examples own_part(Examples examples) {
  const optim::Part part = world().part_of(std::ssize(examples));
  return examples.subspan(part.start, part.length);
}

void require_same_work(const nn::Module& model, Json settings) {
  if (world().size() == 1) return;
  const std::vector<Tensor> weights = model.parameters();
  const Device device = weights[0].device();
  std::int64_t count = 0;
  for (const Tensor& weight : weights) count += weight.numel();
  // Each machine may keep the files in another place, and round a sum in another way.
  settings.erase("--weights");
  const double norm = std::sqrt(detail::sum_of_squares(weights, device).item());
  const double first = detail::gather_json(world(), norm)[0];
  settings["the model (--weights)"] =
      fmt::format("{} weights of norm {:.8g}", count, std::abs(norm - first) <= 1e-6 * first ? first : norm);
  settings["the device"] = device.is_cpu() ? "the CPU" : "a GPU";
  detail::require_alike(world(), settings);
}

}  // namespace halfstep::app
