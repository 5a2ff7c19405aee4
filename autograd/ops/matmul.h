// Matrix products. In 16 bits they accumulate in FP32 and round once.
#pragma once

#include <optional>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// a: (..., M, K) and b: (..., K, N), with the leading dimensions broadcast. A vector is a row on the left and a column
/// on the right.
Tensor matmul(const Tensor& a, const Tensor& b);

/// x weight^T + bias, for x: (..., K), weight: (N, K) and bias: (N).
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

struct AttentionOptions {
  /// Broadcast to (..., Tq, Tk). A boolean mask is true where a key may be seen; a floating one is added to the scores.
  Tensor attn_mask = {};
  double dropout_p = 0;
  /// By default 1 / sqrt(D).
  std::optional<double> scale = {};
};

/// softmax(q k^T scale) v, for q: (..., Tq, D), k: (..., Tk, D) and v: (..., Tk, Dv). A query that may see no key gives
/// zeros.
Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionOptions& options = {});

}  // namespace halfstep
