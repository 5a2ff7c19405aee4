#pragma once

#include <cstdint>

#include "halfstep/core/tensor.h"

namespace halfstep {

enum class Reduction : std::uint8_t { mean, sum, none };

struct CrossEntropyOptions {
  /// A label that counts for nothing. If every label is this one, the mean is 0.
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
};

/// logits: (N, C, ...) with integer labels: (N, ...), or (C) with one label. A label out of range throws: at once on
/// the CPU, and from a GPU when the host next reads from it, with no step applied meanwhile.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options = {});

struct LossOptions {
  Reduction reduction = Reduction::mean;
};

/// The shapes must be equal, since broadcasting (N, 1) against (N) is never what was meant.
Tensor mse_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options = {});

namespace detail {

/// The plain twin of `cross_entropy`, with no reduction, for logits (N, C).
Tensor plain_cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options);

}  // namespace detail
}  // namespace halfstep
