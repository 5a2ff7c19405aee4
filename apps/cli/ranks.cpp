#include "halfstep/apps/cli/ranks.h"

#include <cmath>

#include "halfstep/core/check.h"

namespace halfstep::app {

Examples own_part(const Examples& examples) {
  const optim::Part part = world().part_of(std::ssize(examples));
  return {examples.begin() + part.start, examples.begin() + part.start + part.length};
}

void require_same_work(const nn::Module& model, const train::Settings& settings) {
  if (world().size() == 1) return;
  const NoGrad no_grad;
  std::int64_t count = 0;
  double norm = 0;
  for (const Tensor& weight : model.parameters()) {
    count += weight.numel();
    norm = std::hypot(norm, halfstep::norm(cast(weight, float64)).item());
  }
  // Each machine may keep the files in another place, and round a sum in another way.
  const double first = world().sum(world().rank() == 0 ? norm : 0);
  std::map<std::string, std::string> work = {
      {"the model (--weights)",
       fmt::format("{} weights of norm {:.8g}", count, std::abs(norm - first) <= 1e-6 * first ? first : norm)},
      {"the device", model.parameters()[0].device().is_cpu() ? "the CPU" : "a GPU"}};
  for (const auto& [key, setting] : settings) {
    if (key != "weights") work[setting.label] = setting.value;
  }
  world().require_alike(work);
}

}  // namespace halfstep::app
