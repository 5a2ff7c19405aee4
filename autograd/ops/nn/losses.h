#pragma once

#include <cstdint>
#include <functional>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// `batchmean` is the sum over the size of the first dimension.
enum class Reduction : std::uint8_t { mean, sum, none, batchmean };

struct CrossEntropyOptions {
  /// A label that counts for nothing. If every label is this one, the mean is 0.
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  Reduction reduction = Reduction::mean;
  /// (C). It multiplies each class's term, and the mean is then over the labels' weights.
  Tensor weight = {};
};

/// logits: (N, C, ...) with integer labels: (N, ...), or (C) with one label. A label out of range throws: at once on
/// the CPU, and from a GPU when the host next reads from it, with no step applied meanwhile.
///
/// Floating labels in the logits' shape are probabilities. The mean is then over the examples, whatever the weights.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options = {});

struct ChunkOptions {
  std::int64_t rows = 1024;
  /// The backward pass runs the head again, so that only one chunk of logits is ever held, and not only of their
  /// gradient.
  bool recompute = false;
};

/// The cross entropy of `head(features)`, a few rows at a time. A language model's logits can outweigh all its other
/// activations. features: (..., D) with labels: (...), and the head maps (N, D) to (N, C).
Tensor chunked_cross_entropy(const std::function<Tensor(const Tensor&)>& head, const Tensor& features,
                             const Tensor& labels, const CrossEntropyOptions& options = {},
                             const ChunkOptions& chunks = {});

struct LossOptions {
  Reduction reduction = Reduction::mean;
};

// From here on the two shapes must be equal, since broadcasting (N, 1) against (N) is never what was meant.
Tensor mse_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options = {});
Tensor l1_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options = {});

struct KlDivOptions {
  /// As in PyTorch, it is `batchmean` that gives the divergence of each example.
  Reduction reduction = Reduction::mean;
  bool log_target = false;
};

/// target (log target - log_prediction), which is 0 where the target is.
Tensor kl_div(const Tensor& log_prediction, const Tensor& target, const KlDivOptions& options = {});

/// The tensors are broadcast to the logits' shape.
struct BinaryCrossEntropyOptions {
  Tensor weight = {};
  /// Multiplies only the term of a target of 1.
  Tensor pos_weight = {};
  Reduction reduction = Reduction::mean;
};

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BinaryCrossEntropyOptions& options = {});

namespace detail {

Tensor reduce_losses(const Tensor& losses, Reduction reduction);

/// The plain twin of `cross_entropy`, with no reduction, for logits (N, C).
Tensor plain_cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options);

}  // namespace detail
}  // namespace halfstep
