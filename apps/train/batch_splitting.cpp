#include "halfstep/apps/train/batch_splitting.h"

#include <algorithm>
#include <cmath>

#include "halfstep/amp/autocast/table_hook.h"
#include "halfstep/apps/train/eval_mode.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/shapes.h"

namespace halfstep::train {

Batch part_of(const Batch& batch, std::int64_t first, std::int64_t count) {
  Batch part;
  for (const Tensor& tensor : batch) part.push_back(tensor.dim() == 0 ? tensor : narrow(tensor, 0, first, count));
  return part;
}

bool has_rows(const Batch& batch, const Examples& examples) {
  return std::ranges::all_of(batch, [&](const Tensor& t) { return t.dim() == 0 || t.size(0) == std::ssize(examples); });
}

MicroBatches micro_batches(DataLoader& loader, std::int64_t step, std::int64_t most) {
  struct Part {
    std::int64_t batch;
    std::int64_t first;
    std::int64_t count;
    bool is_whole;
  };
  const std::vector<Examples> batches = loader.own_batches(step);
  std::vector<Part> parts;
  MicroBatches all;
  for (std::int64_t batch = 0; batch < std::ssize(batches); ++batch) {
    const Examples& examples = batches[batch];
    for (std::int64_t first = 0; first < std::ssize(examples); first += most) {
      const std::int64_t count = std::min(most, std::ssize(examples) - first);
      parts.push_back({batch, first, count, count == std::ssize(examples)});
      all.weights.push_back(loader.weight_of({examples.begin() + first, examples.begin() + first + count}, step));
    }
  }
  all.batch_of = [&loader, step, parts,
                  held = std::make_shared<std::pair<std::int64_t, Batch>>(-1, Batch())](std::size_t i) {
    const Part& part = parts[i];
    if (part.is_whole) return loader.batch(step, part.batch);
    if (held->first != part.batch) *held = {part.batch, loader.batch(step, part.batch)};
    return part_of(held->second, part.first, part.count);
  };
  return all;
}

// A loss is the user's own code, so it is tried: in FP32, on a few examples, together and one by one.
std::optional<std::string> why_not_to_split(nn::Module& model, const LossOf& loss_of, DataLoader& loader,
                                            std::int64_t step, Device device) {
  Examples some = loader.own_batches(step)[0];
  some.resize(std::min<std::size_t>(some.size(), 4));
  Batch batch = loader.load_now(some, step);
  if (!has_rows(batch, some)) return "its tensors do not have a row for each example";
  for (Tensor& tensor : batch) tensor = to(tensor, device);

  const detail::RngGuard same_draws;
  const detail::ContextGuard no_tape({.recording = false});
  const amp::Autocast exact = detail::all_in_fp32(model.tree());
  const detail::DeferredEffects statistics;
  loss_of(batch);
  if (statistics.has_any()) return "batch norm would then use other statistics, and give another result";

  const EvalMode no_dropout(model);
  const double whole = loss_of(batch).item();
  double mean = 0;
  for (std::int64_t i = 0; i < std::ssize(some); ++i) {
    mean += loss_of(part_of(batch, i, 1)).item() * loader.count_terms({some[i]}) / loader.count_terms(some);
  }
  if (std::abs(mean - whole) <= 1e-4 * std::abs(whole) + 1e-7) return std::nullopt;
  return "its loss is not the mean of its examples' losses, weighted by the dataset's .terms";
}

}  // namespace halfstep::train
