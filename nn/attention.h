#pragma once

#include <cstdint>

#include "halfstep/nn/layers.h"

namespace halfstep::nn {

struct MultiheadAttentionOptions {
  double dropout = 0;
  bool bias = true;
  /// Position i sees only positions 0 to i.
  bool is_causal = false;
};

/// PyTorch's, with its names, `batch_first=True` and `need_weights=False`. Sequences are (B, T, width).
class MultiheadAttention : public Layer<MultiheadAttention> {
 public:
  using Options = MultiheadAttentionOptions;

  MultiheadAttention(std::int64_t width, std::int64_t heads, const MultiheadAttentionOptions& options = {});

  /// `mask` is as for `scaled_dot_product_attention`, so true is where a key may be seen. It is broadcast to
  /// (B, heads, Tq, Tk).
  Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask = {}) const;
  /// Self-attention.
  Tensor forward(const Tensor& x, const Tensor& mask = {}) const { return forward(x, x, x, mask); }

  const Tensor in_proj_weight;  ///< (3 width, width), for the queries, keys and values.
  const Tensor in_proj_bias;
  Linear out_proj;

 private:
  std::int64_t heads_;
  MultiheadAttentionOptions options_;
};

}  // namespace halfstep::nn
