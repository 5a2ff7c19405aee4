// Layer norm and RMS norm. The formulas of their fused kernels are in kernels/shared/rows/layer_norm.h.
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

struct NormKind {
  bool centres;
  double eps;

  Op backward_op() const { return centres ? Op::layer_norm_backward : Op::rms_norm_backward; }

  Tensor twin(const Tensor& x, const Tensor& w, const Tensor& bias, DType dtype) const {
    return centres ? plain_layer_norm(x, w, bias, eps, dtype) : plain_rms_norm(x, w, eps, dtype);
  }
};

kernels::RowShape rows_in(const Tensor& x, const Tensor& w) {
  kernels::RowShape shape{x.numel() / w.numel(), w.numel(), widened(x.dtype())};
  shape.rows_per_sum = backend_of(x).rows_per_sum(shape);
  return shape;
}

void run_norm(const Tensor& x, const Tensor& w, NormKind kind, kernels::LayerNorm job) {
  job.shape = rows_in(x, w);
  job.eps = kind.eps;
  job.centres = kind.centres;
  job.x = rows_of(x);
  job.w = rows_of(w);
  backend_of(x).for_each_row(job);
}

Tensor new_like(const Tensor& x, DType dtype) { return empty(x.shape(), dtype, x.device()); }

/// For w's gradient. Unless the kernel sums all the rows, it has a first dimension that is yet to be summed.
Tensor new_sums(const Tensor& x, const Tensor& w) {
  const kernels::RowShape rows = rows_in(x, w);
  Shape shape = w.shape();
  if (rows.rows > rows.rows_per_sum) shape.insert(0, kernels::ceil_div(rows.rows, rows.rows_per_sum));
  return empty(shape, rows.compute, x.device());
}

Gradients norm_second_derivative(const Backward& b, NormKind kind) {
  const Tensor x = b.x(0);
  const Tensor w = b.x(1);
  const Tensor g = b.x(2);
  const auto twin = [&] {
    const Twin plain = [&](const std::vector<Tensor>& in) { return kind.twin(in[0], in[1], {}, g.dtype()); };
    return differentiate_backward(plain, {x, w}, g, {b.dy(0), b.dy(1)});
  };
  const auto kernel = [&] {
    const Tensor u = b.dy(0).defined() ? contiguous(b.dy(0)) : zeros_like(x);
    const Tensor a = b.dy(1).defined() ? contiguous(b.dy(1)) : zeros_like(w);
    Gradients out = {new_like(x, x.dtype()), new_sums(x, w), new_like(g, g.dtype())};
    run_norm(x, w, kind,
             {.order = 2,
              .g = rows_of(g),
              .u = rows_of(u),
              .a = rows_of(a),
              .outputs = {rows_of(out[0]), rows_of(out[1]), rows_of(out[2])}});
    return out;
  };
  return kernel_or_twin(kernel, twin);
}

/// (dx + addend, dw), as one recorded op. The addend may be undefined.
Gradients norm_backward(const Tensor& x, const Tensor& w, const Tensor& g, const Tensor& addend, NormKind kind) {
  const Call call(kind.backward_op(), {x, w, contiguous(g), addend.defined() ? contiguous(addend) : addend},
                  {.optional_from = 3});
  const Tensor dx = new_like(x, x.dtype());
  const Tensor sums = new_sums(x, w);
  run_norm(x, w, kind,
           {.order = 1,
            .addend = addend.defined() ? rows_of(call[3]) : kernels::Rows(),
            .g = rows_of(call[2]),
            .outputs = {rows_of(dx), rows_of(sums)}});
  return call.record({dx, sum_to(sums, w.shape(), sums.dtype())}, keep::x0 | keep::x1 | keep::x2,
                     [kind](const Backward& b) {
                       Gradients gradients = norm_second_derivative(b, kind);
                       gradients.push_back(b.dy(0));
                       return gradients;
                     });
}

/// `given` has x, the weight and the bias.
Tensor normalise_rows(const Call& given, const Shape& shape, NormKind kind) {
  check_trailing(given, shape, kind.eps);
  const DType dtype = given.dtype();
  const Tensor& x = given[0];
  const Tensor weight = given[1].defined() ? given[1] : ones(shape, {.dtype = dtype, .device = x.device()});
  if (x.numel() == 0) return kind.twin(x, weight, given[2], dtype);

  const auto wide = [&](const Tensor& t) { return t.defined() ? contiguous(cast(t, widened(dtype))) : t; };
  const Call call(kind.centres ? Op::layer_norm : Op::rms_norm,
                  {contiguous(dtype == float64 ? cast(x, dtype) : x), wide(weight), wide(given[2])},
                  {.optional_from = 2});
  const Tensor y = new_like(x, dtype);
  run_norm(call[0], call[1], kind,
           {.addend = call[2].defined() ? rows_of(call[2]) : kernels::Rows(), .outputs = {rows_of(y)}});
  return call.record(y, keep::x0 | keep::x1, [kind](const Backward& b) {
    Gradients gradients = norm_backward(b.x_as_its_gradient(0), b.x(1), b.dy(), b.take_total(0), kind);
    gradients.push_back(b.dy());
    return gradients;
  });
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

Tensor detail::plain_layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps, DType dtype) {
  const Tensor y = standardise(cast(x, widened(dtype)), last_dims(weight.shape()), eps) * weight;
  return cast(bias.defined() ? y + bias : y, dtype);
}

Tensor detail::plain_rms_norm(const Tensor& x, const Tensor& weight, double eps, DType dtype) {
  const Tensor wide = cast(x, widened(dtype));
  return cast(wide * rsqrt(mean(wide * wide, last_dims(weight.shape()), {.keepdim = true}) + eps) * weight, dtype);
}

Tensor layer_norm(const Tensor& x, const Shape& shape, const LayerNormOptions& options) {
  const Call call(Op::layer_norm, {x, options.weight, options.bias}, {.optional_from = 1, .kernel_widens = true});
  return normalise_rows(call, shape, {.centres = true, .eps = options.eps});
}

Tensor rms_norm(const Tensor& x, const Shape& shape, const RmsNormOptions& options) {
  const Call call(options.feeds_matmul ? Op::rms_norm_for_matmul : Op::rms_norm, {x, options.weight, Tensor()},
                  {.optional_from = 1, .kernel_widens = true});
  return normalise_rows(call, shape, {.centres = false, .eps = options.eps});
}

}  // namespace halfstep
