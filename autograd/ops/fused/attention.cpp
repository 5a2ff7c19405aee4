// The formulas of the fused kernels are in kernels/shared/attention.h. Higher derivatives come from the twin.
#include "halfstep/autograd/ops/fused/attention.h"

#include <array>
#include <cmath>
#include <limits>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/composites.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/fused/dropout_mask.h"
#include "halfstep/autograd/ops/fused/twin.h"
#include "halfstep/autograd/ops/matmul.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

namespace {

struct AttentionSettings {
  double scale;
  /// Query i sees no key after i + lookahead.
  std::int64_t lookahead;
  kernels::DropoutMask dropout;
};

/// All have rank 4, (B, H, rows, columns). k and v may have fewer heads. The last two may be undefined, and are
/// broadcast.
struct AttentionInputs {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor bias;
  Tensor visible;

  static AttentionInputs saved_in(const Backward& b) { return {b.x(0), b.x(1), b.x(2), b.x(3), b.constant(0)}; }

  Shape scores_shape() const { return {q.size(0), q.size(1), q.size(2), k.size(2)}; }
};

/// Each head for every one of its group.
Tensor repeat_heads(const Tensor& t, std::int64_t heads) {
  return t.size(1) == heads ? t : repeat_interleave(t, heads / t.size(1), 1);
}

/// Its derivative, for the gradients of k and v.
Gradients sum_groups(Gradients gradients, std::int64_t heads) {
  for (const std::size_t i : {1, 2}) {
    const Tensor g = gradients[i];
    if (!g.defined() || g.size(1) == heads) continue;
    gradients[i] = sum(reshape(g, {g.size(0), heads, g.size(1) / heads, g.size(2), g.size(3)}), 2);
  }
  return gradients;
}

Tensor twin_of(const AttentionInputs& in, const AttentionSettings& settings) {
  constexpr double hidden = -std::numeric_limits<double>::infinity();
  const DType wide = widened(in.q.dtype());
  Tensor scores = matmul(cast(in.q, wide), transpose(repeat_heads(cast(in.k, wide), in.q.size(1)), -1, -2));
  if (settings.scale != 1) scores = scores * settings.scale;
  if (in.bias.defined()) scores = scores + cast(in.bias, wide);
  Tensor visible = in.visible;
  if (settings.lookahead < scores.size(3)) {
    const TensorOptions here{.device = scores.device()};
    const Tensor earlier =
        arange(scores.size(3), here) <= unsqueeze(arange(scores.size(2), here), 1) + settings.lookahead;
    visible = visible.defined() ? logical_and(visible, earlier) : earlier;
  }
  if (visible.defined()) scores = where(visible, scores, hidden);
  if (scores.numel() > 0) {
    // The shift changes no result, so it is a constant. A query that sees no key gets 0 / 1 for each.
    const Tensor largest = amax(detach(scores), -1, {.keepdim = true});
    const Tensor blind = largest == hidden;
    const Tensor weights = exp(scores - where(blind, 0, largest));
    scores = weights * (1 / (sum(weights, -1, {.keepdim = true}) + blind));
  }
  return cast(matmul(apply_mask(scores, settings.dropout), repeat_heads(cast(in.v, wide), in.q.size(1))), in.q.dtype());
}

kernels::Heads heads_of(const Tensor& t, const std::optional<Shape>& shape = {}) {
  if (!t.defined()) return {};
  const Shape strides = shape ? broadcast_strides(t.shape(), t.strides(), *shape) : t.strides();
  return {t.data(), t.dtype(), {strides[0], strides[1], strides[2], strides[3]}};
}

kernels::Heads grouped(const Tensor& t, std::int64_t heads) {
  kernels::Heads shared = heads_of(t);
  shared.group = heads / t.size(1);
  return shared;
}

kernels::Attention job_for(const AttentionInputs& in, const AttentionSettings& settings) {
  const Shape scores = in.scores_shape();
  return {scores[0],
          scores[1],
          scores[2],
          scores[3],
          in.q.size(3),
          in.v.size(3),
          settings.scale,
          settings.lookahead,
          settings.dropout,
          heads_of(in.q),
          grouped(in.k, scores[1]),
          grouped(in.v, scores[1]),
          heads_of(in.bias, scores),
          heads_of(in.visible, scores)};
}

/// It lies as (B, T, H, D), so that joining its heads takes no copy.
Tensor new_heads(const Shape& shape, const Tensor& like) {
  return empty(shape, like.dtype(), like.device(), strides_in_order(shape, {0, 2, 1, 3}));
}

/// Whether `t` is one of two or three, k and v among them, that make up the rows (B, T, parts, H, D) of a block of
/// memory.
bool is_part_of_joint(const AttentionInputs& in, const Tensor& t) {
  const Storage* storage = in.k.impl().storage.get();
  const std::vector parts =
      in.q.impl().storage.get() == storage ? std::vector{in.q, in.k, in.v} : std::vector{in.k, in.v};
  const std::int64_t width = in.k.size(1) * in.k.size(3);
  const Shape strides = {in.k.size(2) * std::ssize(parts) * width, in.k.size(3), std::ssize(parts) * width, 1};
  for (std::int64_t i = 0; i < std::ssize(parts); ++i) {
    const TensorImpl& part = parts[i].impl();
    if (part.storage.get() != storage || part.shape != in.k.shape() || part.offset != i * width ||
        !has_strides(parts[i], strides)) {
      return false;
    }
  }
  return t.impl().storage.get() == storage &&
         std::cmp_equal(storage->bytes(), std::ssize(parts) * t.numel() * size_of(t.dtype()));
}

/// Makes (dq, dk, dv) and perhaps ds, for `job` to write.
Gradients new_gradients(kernels::Attention& job, const AttentionInputs& in, const Tensor& g, bool has_ds) {
  Gradients out;
  for (const Tensor& t : {in.q, in.k, in.v}) {
    const Shape shape = {t.size(0), job.heads, t.size(2), t.size(3)};
    out.push_back(shape == t.shape() && is_part_of_joint(in, t) ? Tensor() : new_heads(shape, g));
  }
  // Those that one matmul made get gradients that lie as they do, so that its backward pass needs no copy.
  std::shared_ptr<Storage> joint;
  for (const auto& [gradient, t] : {std::pair(&out[0], in.q), {&out[1], in.k}, {&out[2], in.v}}) {
    if (gradient->defined()) continue;
    if (!joint) joint = std::make_shared<Storage>(t.device(), t.impl().storage->bytes(), &MemoryUse::activations);
    *gradient = Tensor({joint, t.dtype(), t.shape(), t.strides(), t.impl().offset});
  }
  job.g = heads_of(g);
  job.dq = heads_of(out[0]);
  job.dk = heads_of(out[1]);
  job.dv = heads_of(out[2]);
  if (has_ds) job.ds = out.emplace_back(empty(in.scores_shape(), widened(g.dtype()), g.device())).data();
  return out;
}

Gradients fused_second_derivative(const Backward& b, const AttentionSettings& settings, bool has_ds) {
  const AttentionInputs in = AttentionInputs::saved_in(b);
  const Tensor g = b.x(4);
  const auto direction = [&](int i) {
    return b.dy(i).defined() ? b.dy(i) : repeat_heads(zeros_like(b.x(i)), g.size(1));
  };
  const std::array u = {direction(0), direction(1), direction(2), has_ds ? b.dy(3) : Tensor()};
  kernels::Attention job = job_for(in, settings);
  Gradients out = new_gradients(job, in, g, b.wants(3));
  out.resize(4);
  job.out = heads_of(out.emplace_back(new_heads(g.shape(), g)));
  job.uq = heads_of(u[0]);
  job.uk = heads_of(u[1]);
  job.uv = heads_of(u[2]);
  job.us = heads_of(u[3]);
  backend_of(g).attend(job);
  return out;
}

Gradients plain_second_derivative(const Backward& b, const AttentionSettings& settings, bool has_ds) {
  const AttentionInputs in = AttentionInputs::saved_in(b);
  std::vector<Tensor> xs = {in.q, repeat_heads(in.k, in.q.size(1)), repeat_heads(in.v, in.q.size(1))};
  std::vector<Tensor> cotangents = {b.dy(0), b.dy(1), b.dy(2)};
  if (in.bias.defined()) {
    xs.push_back(expand(in.bias, in.scores_shape()));
    cotangents.push_back(has_ds ? b.dy(3) : Tensor());
  }
  const Twin twin = [&](const std::vector<Tensor>& x) {
    return twin_of({x[0], x[1], x[2], x.size() > 3 ? x[3] : Tensor(), in.visible}, settings);
  };
  Gradients gradients = differentiate_backward(twin, xs, b.x(4), cotangents);
  if (!in.bias.defined()) gradients.insert(gradients.begin() + 3, Tensor());
  return gradients;
}

/// (dq, dk, dv) and perhaps ds, as one recorded op.
Gradients attention_backward(const AttentionInputs& in, const AttentionSettings& settings, const Tensor& g,
                             bool has_ds) {
  const Call call(Op::attention_backward, {in.q, in.k, in.v, in.bias, g}, {.optional_from = 3});
  kernels::Attention job = job_for(in, settings);
  const Gradients out = new_gradients(job, in, g, has_ds);
  call.backend().attend(job);
  const bool has_kernel = call.backend().attends_twice(g.dtype(), std::max(job.depth, job.value_depth));
  return call.record(out, keep::inputs,
                     [settings, has_ds, has_kernel](const Backward& b) {
                       const auto kernel = [&] { return fused_second_derivative(b, settings, has_ds); };
                       const auto twin = [&] { return plain_second_derivative(b, settings, has_ds); };
                       return sum_groups(kernel_or_twin(kernel, twin, has_kernel), b.x(1).size(1));
                     },
                     {in.visible});
}

Tensor fused_attention(const AttentionInputs& in, const AttentionSettings& settings) {
  if (in.q.numel() == 0 || in.v.numel() == 0) return twin_of(in, settings);
  const Call call(Op::attention, {in.q, in.k, in.v, in.bias}, {.optional_from = 3});
  const Tensor out = new_heads({in.q.size(0), in.q.size(1), in.q.size(2), in.v.size(3)}, in.q);
  kernels::Attention job = job_for(in, settings);
  job.out = heads_of(out);
  call.backend().attend(job);
  return call.record(out, keep::inputs,
                     [settings](const Backward& b) {
                       const AttentionInputs saved = AttentionInputs::saved_in(b);
                       return sum_groups(attention_backward(saved, settings, b.dy(), b.wants(3)), saved.k.size(1));
                     },
                     {in.visible});
}

Shape with_matrix(Shape batch, std::int64_t rows, std::int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

/// The dimensions before the last two, which q, k and v are broadcast to.
Shape batch_of(const Tensor& q, const Tensor& k, const Tensor& v) {
  std::optional<Shape> batch;
  if (q.dim() >= 2 && k.dim() >= 2 && v.dim() >= 2 && q.size(-1) == k.size(-1) && k.size(-2) == v.size(-2)) {
    batch = Shape();
    for (const Tensor& t : {q, k, v}) {
      if (batch) batch = broadcast(*batch, {t.shape().begin(), t.shape().end() - 2});
    }
  }
  if (!batch) {
    fail(
        "attention: needs q (..., Tq, D), k (..., Tk, D) and v (..., Tk, Dv), got {}, {} and {}. For k and v with "
        "fewer heads, set .enable_gqa.",
        q.shape(), k.shape(), v.shape());
  }
  return *batch;
}

/// Checks the arguments, and brings them to rank 4 for `method`.
Tensor attend_by(Tensor (*method)(const AttentionInputs&, const AttentionSettings&), const Tensor& q, const Tensor& k,
                 const Tensor& v, const AttentionOptions& options) {
  const Call call(Op::attention, {q, k, v});
  call.require_one_dtype();
  require(options.causal_offset == 0 || (options.is_causal && options.causal_offset > 0),
          "attention: .causal_offset needs .is_causal, and must be 0 or more, got {}", options.causal_offset);
  const bool has_groups = options.enable_gqa;
  require(!has_groups || (q.dim() == 4 && k.dim() == 4 && v.dim() == 4 && k.size(1) == v.size(1) && k.size(1) > 0 &&
                          q.size(1) % k.size(1) == 0),
          "attention: .enable_gqa needs q (B, H, Tq, D), and k and v with heads that divide H, got {}, {} and {}",
          q.shape(), k.shape(), v.shape());
  const auto one_head = [&](const Tensor& t) { return has_groups ? narrow(detach(t), 1, 0, 1) : t; };
  const Shape batch = batch_of(q, one_head(k), one_head(v));
  const auto as_keys = [&](const Tensor& t) { return expand(t, {batch[0], -1, -1, -1}); };
  const Shape scores = with_matrix(batch, q.size(-2), k.size(-2));
  for (const Tensor& t : {options.attn_mask, options.bias}) {
    if (!t.defined()) continue;
    require(broadcast(t.shape(), scores) == scores && t.device() == q.device(),
            "attention: a mask or bias must broadcast to the scores, {} on {}, got {} on {}", scores, q.device(),
            t.shape(), t.device());
    require(is_floating(t.dtype()) || (t.dtype() == boolean && t.is(options.attn_mask)),
            "attention: a mask must be boolean or floating, and a bias floating, got {}. Convert it with hs::cast.",
            t.dtype());
  }
  const auto as_heads = [&](const Tensor& t, std::int64_t rows, std::int64_t columns) {
    const Tensor whole = expand(t, with_matrix(batch, rows, columns));
    return batch.size() == 2 ? whole : reshape(whole, {batch.numel(), 1, rows, columns});
  };
  const auto as_scores = [&](const Tensor& t) {
    return !t.defined() || batch.size() == 2 ? t : as_heads(t, q.size(-2), k.size(-2));
  };
  Tensor bias = options.bias;
  Tensor visible = options.attn_mask;
  if (visible.defined() && visible.dtype() != boolean) {
    bias = bias.defined() ? bias + visible : visible;
    visible = {};
  }
  const AttentionInputs in{as_heads(call[0], q.size(-2), q.size(-1)),
                           has_groups ? as_keys(call[1]) : as_heads(call[1], k.size(-2), k.size(-1)),
                           has_groups ? as_keys(call[2]) : as_heads(call[2], v.size(-2), v.size(-1)), as_scores(bias),
                           as_scores(visible)};
  const AttentionSettings settings{options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(-1)))),
                                   options.is_causal ? std::min(options.causal_offset, k.size(-2)) : k.size(-2),
                                   draw_mask("attention", options.dropout_p, scores.numel())};
  return reshape(method(in, settings), with_matrix(batch, q.size(-2), v.size(-1)));
}

}  // namespace

Tensor scaled_dot_product_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionOptions& options) {
  return attend_by(fused_attention, q, k, v, options);
}

Tensor detail::plain_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  return attend_by(twin_of, q, k, v, options);
}

}  // namespace halfstep
