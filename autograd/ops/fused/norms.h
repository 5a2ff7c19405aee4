#pragma once

#include "halfstep/core/tensor.h"

namespace halfstep {

/// The tensors are optional, and all but the count have shape (C).
struct BatchNormOptions {
  Tensor weight = {};
  Tensor bias = {};
  Tensor running_mean = {};
  Tensor running_var = {};
  Tensor num_batches_tracked = {};
  /// Uses the batch's statistics and updates the running ones, unless the batch's are not finite. Otherwise it uses
  /// the running ones.
  bool training = true;
  double momentum = 0.1;
  double eps = 1e-5;
};

/// Normalises each channel of x: (N, C, ...). The result has x's dtype; the arithmetic is FP32 or wider.
Tensor batch_norm(const Tensor& x, const BatchNormOptions& options = {});

/// What usually follows a batch norm. Its kernel can do that as it writes.
struct BatchNormTail {
  /// Added to the result.
  Tensor residual = {};
  /// Applied last.
  bool relu = false;
};

struct LayerNormOptions {
  Tensor weight = {};
  Tensor bias = {};
  double eps = 1e-5;
};

/// Normalises over x's last dimensions, whose sizes are `shape`.
Tensor layer_norm(const Tensor& x, const Shape& shape, const LayerNormOptions& options = {});

/// Normalises each example of x: (N, C, ...) over each of its groups of channels. The parameters have shape (C). The
/// result has x's dtype; the arithmetic is FP32 or wider.
Tensor group_norm(const Tensor& x, std::int64_t groups, const LayerNormOptions& options = {});

struct RmsNormOptions {
  Tensor weight = {};
  double eps = 1e-6;
  /// For a result that only matmuls read. Autocast then has it written in 16 bits, which saves their cast.
  bool feeds_matmul = false;
};

/// Divides by the root of the mean square over x's last dimensions, whose sizes are `shape`.
Tensor rms_norm(const Tensor& x, const Shape& shape, const RmsNormOptions& options = {});

namespace detail {

Tensor fused_batch_norm(const Tensor& input, const BatchNormOptions& options, const BatchNormTail& tail);
Tensor plain_tail(const Tensor& y, const BatchNormTail& tail);

/// To mean 0 and variance 1 over `dims`.
Tensor standardise(const Tensor& x, const Shape& dims, double eps);

// Plain twins, with a result of `dtype`. A bias may be undefined.
Tensor plain_layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps, DType dtype);
Tensor plain_group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias, double eps);
Tensor plain_rms_norm(const Tensor& x, const Tensor& weight, double eps, DType dtype);

/// The plain twin of `batch_norm`. It uses the given statistics or, without them, the batch's.
Tensor plain_batch_norm(const Tensor& x, const Tensor& gamma, const Tensor& beta, double eps, const Tensor& mean = {},
                        const Tensor& variance = {});

}  // namespace detail
}  // namespace halfstep
