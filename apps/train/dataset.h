#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep::train {

/// Tensors whose first dimension counts the examples.
using Batch = std::vector<Tensor>;
/// Their numbers in a dataset, from 0.
using Examples = std::vector<std::int64_t>;

/// Examples that are loaded a batch at a time, so they need not fit in memory.
struct Dataset {
  std::int64_t size = 0;
  /// It runs ahead on another thread, one call at a time, and may be asked for any batch again. Its random numbers
  /// follow from the run's seed and the step. Epochs count from 0.
  std::function<Batch(const Examples& examples, std::int64_t epoch)> load = {};
  /// If it is given, examples of like length are batched together, so that little is padding.
  std::function<std::int64_t(std::int64_t example)> length = {};
  /// How many terms an example adds to the mean that is the loss, such as its target tokens. By default it is one.
  std::function<std::int64_t(std::int64_t example)> terms = {};
  /// Anything that changes when the contents do. A resume with another is refused.
  std::string fingerprint = {};
};

/// Example i is row i of each tensor.
Dataset rows_of(const std::vector<Tensor>& tensors);

/// For inference: calls `use(first, count)` on `total` examples, `size` at a time. A batch that runs out of memory is
/// halved and tried again, so `use` should keep nothing until its tensors are done. It returns the size that fitted.
std::int64_t in_batches(std::int64_t total, std::int64_t size,
                        const std::function<void(std::int64_t first, std::int64_t count)>& use);

struct Split {
  Examples train;
  Examples validation;
};

/// Sets a seeded tenth of `count` examples aside, and at least one.
Split hold_out(std::int64_t count, std::uint64_t seed);
/// The same for each class. The only example of a class is kept for training.
Split hold_out_by_class(const std::vector<std::int64_t>& labels, std::uint64_t seed);

}  // namespace halfstep::train
