#include "halfstep/nn/attention.h"

#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/fused/attention.h"
#include "halfstep/autograd/ops/matmul.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/check.h"
#include "halfstep/nn/init.h"

namespace halfstep::nn {

MultiheadAttention::MultiheadAttention(std::int64_t width, std::int64_t heads, const MultiheadAttentionOptions& options)
    : in_proj_weight(add_parameter("in_proj_weight", zeros({3 * width, width}))),
      in_proj_bias(options.bias ? add_parameter("in_proj_bias", zeros({3 * width})) : Tensor()),
      out_proj(width, width, {options.bias}),
      heads_(heads),
      options_(options) {
  require(heads > 0 && width % heads == 0, "MultiheadAttention: {} heads do not divide a width of {}", heads, width);
  require_fraction("MultiheadAttention", "dropout", options.dropout);
  add("out_proj", out_proj);
  init::xavier_uniform(in_proj_weight);
  if (options.bias) init::constant(out_proj.bias, 0);
}

Tensor MultiheadAttention::forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const Tensor& mask) const {
  const Scope scope(*this);
  const std::int64_t width = in_proj_weight.size(1);
  for (const Tensor& x : {query, key, value}) {
    require(x.dim() == 3 && x.size(2) == width, "MultiheadAttention: needs sequences (B, T, {}), got {}", width,
            x.shape());
  }
  // Self-attention needs only one matmul.
  const Tensor joint = query.is(key) && key.is(value) ? linear(query, in_proj_weight, in_proj_bias) : Tensor();
  // (B, T, width) to (B, heads, T, width / heads), through one third of the projection.
  const auto project = [&](const Tensor& x, std::int64_t third) {
    const auto part = [&](const Tensor& all) { return all.defined() ? narrow(all, 0, third * width, width) : all; };
    const Tensor y =
        joint.defined() ? narrow(joint, 2, third * width, width) : linear(x, part(in_proj_weight), part(in_proj_bias));
    return transpose(reshape(y, {x.size(0), x.size(1), heads_, width / heads_}), 1, 2);
  };
  const Tensor q = project(query, 0);
  const Tensor k = project(key, 1);
  const Tensor mixed = scaled_dot_product_attention(
      q, k, project(value, 2),
      {.attn_mask = mask, .dropout_p = is_training() ? options_.dropout : 0, .is_causal = options_.is_causal});
  return out_proj(flatten(transpose(mixed, 1, 2), 2));
}

}  // namespace halfstep::nn
