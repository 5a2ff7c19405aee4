#include "halfstep/autograd/ops/fused/dropout.h"

#include <cmath>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/fused/dropout_mask.h"
#include "halfstep/core/random.h"

namespace halfstep {

using namespace detail;
using kernels::DropoutMask;

namespace {

DropoutMask mask_for(const Tensor& x, double p, bool training) {
  return draw_mask("dropout", training || !(p >= 0 && p <= 1) ? p : 0, x.numel());
}

/// call[0] times the mask, plus call[1] if there is one.
Tensor run_dropout(const Call& call, DType dtype, const DropoutMask& mask, bool rectifies = false) {
  call.require_floating();
  Tensor y = empty(call[0].shape(), dtype, call.device());
  const kernels::Rows addend = call.inputs().size() > 1 ? rows_of(call[1]) : kernels::Rows();
  if (y.numel() > 0) call.backend().run(kernels::Dropout{flat_of(y), rows_of(call[0]), addend, mask, rectifies});
  return y;
}

}  // namespace

DropoutMask detail::draw_mask(const char* op, double p, std::int64_t count) {
  require(p >= 0 && p <= 1, "{}: the probability of dropout must be from 0 to 1, got {}", op, p);
  if (p == 0) return {};
  Philox philox = draw_blocks(kernels::ceil_div(count, DropoutMask::per_block));
  philox.stream = dropout_stream();
  return {philox, static_cast<std::uint32_t>(std::lround(p * 0x1p16)), p < 1 ? 1 / (1 - p) : 0};
}

// It is linear, and its own derivative.
Tensor detail::apply_mask(const Tensor& x, const DropoutMask& mask, std::optional<DType> dtype) {
  if (!mask.is_on()) return x;
  const Call call(Op::dropout, {contiguous(x)}, {.kernel_widens = true});
  return call.record(run_dropout(call, dtype.value_or(call.dtype()), mask), keep::nothing,
                     [mask, own = x.dtype()](const Backward& b) -> Gradients {
                       return {apply_mask(b.dy(), mask, b.gradient_dtype(own))};
                     });
}

Tensor dropout(const Tensor& x, double p, bool training) { return apply_mask(x, mask_for(x, p, training)); }

Tensor detail::add_dropout(const Tensor& x, const Tensor& y, double p, bool training) {
  const DropoutMask mask = mask_for(y, p, training);
  if (!mask.is_on() || x.shape() != y.shape()) return x + apply_mask(y, mask);
  const Call call(Op::add, {contiguous(y), contiguous(x)}, {.kernel_widens = true});
  return call.record(run_dropout(call, call.dtype(), mask), keep::nothing,
                     [mask, own = y.dtype()](const Backward& b) -> Gradients {
                       return {b.wants(0) ? apply_mask(b.dy(), mask, b.gradient_dtype(own)) : Tensor(), b.dy()};
                     });
}

// A result above zero was not dropped, so the backward pass needs no random numbers.
Tensor detail::relu_dropout(const Tensor& x, double p, bool training) {
  const DropoutMask mask = mask_for(x, p, training);
  if (!mask.is_on()) return relu(x);
  const Call call(Op::dropout, {contiguous(x)}, {.kernel_widens = true});
  return call.record(
      run_dropout(call, call.dtype(), mask, true), keep::y,
      [factor = mask.factor](const Backward& b) -> Gradients { return {relu_backward(b.dy(), b.y(), factor)}; });
}

}  // namespace halfstep
