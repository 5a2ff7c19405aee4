// Norms within one example. The formulas of RMS norm's fused kernels are in kernels/shared/rms_norm.h.
#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/fused/norms.h"
#include "halfstep/autograd/ops/fused/twin.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"

namespace halfstep {

using namespace detail;

namespace {

/// Checks call[0], the input, and the parameters after it.
void check_trailing(const Call& call, const Shape& shape, double eps) {
  const Shape& whole = call[0].shape();
  call.require_floating();
  require_not_negative(call.name(), "eps", eps);
  require(!shape.empty() && shape.size() <= whole.size() && Shape(whole.end() - shape.size(), whole.end()) == shape,
          "{}: the input's shape must end in {}, got {}", call.name(), shape, whole);
  for (const Tensor& parameter : std::span(call.inputs()).subspan(1)) {
    if (!parameter.defined()) continue;
    require(parameter.shape() == shape, "{}: its parameters must have shape {}, got {}", call.name(), shape,
            parameter.shape());
  }
}

void run_rms_norm(const Tensor& x, const Tensor& w, double eps, kernels::RmsNorm job) {
  job.shape = {x.numel() / w.numel(), w.numel(), widened(x.dtype())};
  job.eps = eps;
  job.x = rows_of(x);
  job.w = rows_of(w);
  backend_of(x).for_each_row(job);
}

Tensor new_like(const Tensor& x, DType dtype) { return empty(x.shape(), dtype, x.device()); }

Gradients rms_second_derivative(const Backward& b, double eps) {
  const Tensor x = b.x(0);
  const Tensor w = b.x(1);
  const Tensor g = b.x(2);
  const auto twin = [&] {
    const Twin plain = [&](const std::vector<Tensor>& in) { return plain_rms_norm(in[0], in[1], eps, g.dtype()); };
    return differentiate_backward(plain, {x, w}, g, {b.dy(0), b.dy(1)});
  };
  const auto kernel = [&] {
    const Tensor u = b.dy(0).defined() ? contiguous(b.dy(0)) : zeros_like(x);
    const Tensor a = b.dy(1).defined() ? contiguous(b.dy(1)) : zeros_like(w);
    Gradients out = {new_like(x, x.dtype()), new_like(x, widened(x.dtype())), new_like(g, g.dtype())};
    run_rms_norm(x, w, eps,
                 {.order = 2,
                  .g = rows_of(g),
                  .u = rows_of(u),
                  .a = rows_of(a),
                  .outputs = {rows_of(out[0]), rows_of(out[1]), rows_of(out[2])}});
    return out;
  };
  return kernel_or_twin(kernel, twin);
}

/// (dx, dw), as one recorded op.
Gradients rms_norm_backward(const Tensor& x, const Tensor& w, const Tensor& g, double eps) {
  const Call call(Op::rms_norm_backward, {x, w, contiguous(g)});
  const Tensor dx = new_like(x, x.dtype());
  const Tensor terms = new_like(x, widened(x.dtype()));
  run_rms_norm(x, w, eps, {.order = 1, .g = rows_of(call[2]), .outputs = {rows_of(dx), rows_of(terms)}});
  return call.record({dx, sum_to(terms, w.shape(), terms.dtype())}, keep::inputs,
                     [eps](const Backward& b) { return rms_second_derivative(b, eps); });
}

Shape last_dims(const Shape& shape) {
  Shape dims;
  for (std::int64_t back = 1; back <= std::ssize(shape); ++back) dims.push_back(-back);
  return dims;
}

}  // namespace

Tensor detail::standardise(const Tensor& x, const Shape& dims, double eps) {
  const Tensor centred = x - mean(x, dims, {.keepdim = true});
  return centred * rsqrt(mean(centred * centred, dims, {.keepdim = true}) + eps);
}

Tensor layer_norm(const Tensor& x, const Shape& shape, const LayerNormOptions& options) {
  const Call call(Op::layer_norm, {x, options.weight, options.bias}, {.optional_from = 1, .kernel_widens = true});
  check_trailing(call, shape, options.eps);
  Tensor y = standardise(cast(call[0], widened(call.dtype())), last_dims(shape), options.eps);
  if (call[1].defined()) y = y * call[1];
  if (call[2].defined()) y = y + call[2];
  return cast(y, call.dtype());
}

Tensor group_norm(const Tensor& x, std::int64_t groups, const LayerNormOptions& options) {
  const Call call(Op::group_norm, {x, options.weight, options.bias}, {.optional_from = 1, .kernel_widens = true});
  call.require_floating();
  require_not_negative("group_norm", "eps", options.eps);
  require(x.dim() >= 2 && groups > 0 && x.size(1) % groups == 0,
          "group_norm: needs an input (N, C, ...) whose channels {} groups divide, got {}", groups, x.shape());
  const auto per_channel = [&](const Tensor& parameter) {
    require(parameter.shape() == Shape{x.size(1)}, "group_norm: its parameters must have shape ({}), got {}", x.size(1),
            parameter.shape());
    return laid_along(parameter, 1, x.dim());
  };
  const Tensor rows = flatten(cast(x, widened(call.dtype())), 1);
  Tensor y =
      reshape(standardise(reshape(rows, {x.size(0), groups, rows.size(1) / groups}), {2}, options.eps), x.shape());
  if (call[1].defined()) y = y * per_channel(call[1]);
  if (call[2].defined()) y = y + per_channel(call[2]);
  return cast(y, call.dtype());
}

Tensor detail::plain_rms_norm(const Tensor& x, const Tensor& weight, double eps, DType dtype) {
  const Tensor wide = cast(x, widened(dtype));
  return cast(wide * rsqrt(mean(wide * wide, last_dims(weight.shape()), {.keepdim = true}) + eps) * weight, dtype);
}

Tensor rms_norm(const Tensor& x, const Shape& shape, const RmsNormOptions& options) {
  const Call given(options.feeds_matmul ? Op::rms_norm_for_matmul : Op::rms_norm, {x, options.weight},
                   {.optional_from = 1, .kernel_widens = true});
  check_trailing(given, shape, options.eps);
  const DType dtype = given.dtype();
  const Tensor weight = given[1].defined() ? given[1] : ones(shape, {.dtype = dtype, .device = x.device()});
  if (x.numel() == 0) return plain_rms_norm(x, weight, options.eps, dtype);

  const Call call(Op::rms_norm,
                  {contiguous(dtype == float64 ? cast(x, dtype) : x), contiguous(cast(weight, widened(dtype)))});
  const Tensor y = new_like(x, dtype);
  run_rms_norm(call[0], call[1], options.eps, {.outputs = {rows_of(y)}});
  return call.record(y, keep::inputs,
                     [eps = options.eps](const Backward& b) { return rms_norm_backward(b.x(0), b.x(1), b.dy(), eps); });
}

}  // namespace halfstep
