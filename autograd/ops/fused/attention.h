#pragma once

#include <optional>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// The tensors are broadcast to (..., Tq, Tk).
struct AttentionOptions {
  /// A boolean mask is true where a key may be seen; a floating one is added to the scores.
  Tensor attn_mask = {};
  double dropout_p = 0;
  /// By default 1 / sqrt(D).
  std::optional<double> scale = {};
  /// Query i sees only keys 0 to i.
  bool is_causal = false;
  /// Added to the scores, for use beside a boolean mask.
  Tensor bias = {};
  /// Query i sees keys 0 to i + causal_offset. With a cache, that is the number of keys from earlier calls.
  std::int64_t causal_offset = 0;
  /// Grouped queries: k and v are (B, H / G, ...), and each of their heads serves G neighbouring ones of q, with no
  /// copy.
  bool enable_gqa = false;
};

/// softmax(q k^T scale) v, for q: (..., Tq, D), k: (..., Tk, D) and v: (..., Tk, Dv). A query that may see no key gives
/// zeros. The scores are FP32 or wider, and are not kept for backward.
Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionOptions& options = {});

namespace detail {

/// Its plain twin, which draws the same random numbers.
Tensor plain_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options);

}  // namespace detail
}  // namespace halfstep
