// The formulas of the fused kernels are in kernels/shared/rows/softmax.h. Backward keeps the input, which autocast
// often has in 16 bits, and not the FP32 result.
#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/fused/twin.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"

namespace halfstep {

using namespace detail;

namespace {

Tensor run_softmax(const Tensor& x, bool is_log, kernels::Rows g, DType dtype) {
  const Tensor out = empty(x.shape(), dtype, x.device());
  const kernels::RowShape shape{x.numel() / x.size(-1), x.size(-1), widened(x.dtype())};
  backend_of(x).for_each_row(kernels::Softmax{shape, g.data != nullptr ? 1 : 0, is_log, rows_of(x), g, rows_of(out)});
  return out;
}

Tensor softmax_backward(const Tensor& x, const Tensor& g, bool is_log) {
  const Call call(Op::softmax_backward, {x, contiguous(g)});
  const Twin twin = [is_log, dtype = g.dtype()](const std::vector<Tensor>& in) {
    return plain_softmax(in[0], -1, is_log, dtype);
  };
  return call.record(run_softmax(x, is_log, rows_of(call[1]), x.dtype()), keep::inputs, derivative_by_twin(1, twin));
}

Tensor fused_softmax(Op op, const Tensor& x, std::int64_t dim) {
  const Call given(op, {x}, {.kernel_widens = true});
  given.require_floating();
  const bool is_log = op == Op::log_softmax;
  const bool is_last = wrap_dim(given.name(), dim, x.shape()) + 1 == x.shape().size();
  if (x.numel() == 0) return cast(clone(x), given.dtype());
  const auto turned = [&](const Tensor& t) { return is_last ? t : transpose(t, dim, -1); };
  const Call call(op, {contiguous(turned(x))});
  return turned(call.record(
      run_softmax(call[0], is_log, {}, given.dtype()), keep::x0,
      [is_log](const Backward& b) -> Gradients { return {softmax_backward(b.x_as_its_gradient(0), b.dy(), is_log)}; }));
}

}  // namespace

// The shift changes no result, so it is a constant.
Tensor detail::plain_softmax(const Tensor& x, std::int64_t dim, bool is_log, DType dtype) {
  const Tensor wide = cast(x, widened(dtype));
  const Tensor shifted = wide - amax(detach(wide), dim, {.keepdim = true});
  const Tensor weights = exp(shifted);
  const Tensor total = sum(weights, dim, {.keepdim = true});
  return cast(is_log ? shifted - log(total) : weights / total, dtype);
}

Tensor softmax(const Tensor& x, std::int64_t dim) { return fused_softmax(Op::softmax, x, dim); }
Tensor log_softmax(const Tensor& x, std::int64_t dim) { return fused_softmax(Op::log_softmax, x, dim); }

}  // namespace halfstep
