#include "halfstep/autograd/ops/dropout.h"

#include <cmath>

#include "halfstep/autograd/call.h"
#include "halfstep/autograd/ops/copies.h"
#include "halfstep/autograd/ops/dropout_mask.h"

namespace halfstep {

using kernels::DropoutMask;

DropoutMask detail::draw_mask(const char* op, double p, std::int64_t count) {
  require(p >= 0 && p <= 1, "{}: the probability of dropout must be from 0 to 1, got {}", op, p);
  if (p == 0) return {};
  return {draw_blocks(kernels::ceil_div(count, DropoutMask::per_block)),
          static_cast<std::uint32_t>(std::lround(p * 0x1p16)), p < 1 ? 1 / (1 - p) : 0};
}

// It is linear, and its own derivative.
Tensor detail::apply_mask(const Tensor& x, const DropoutMask& mask) {
  if (!mask.is_on()) return x;
  const Call call(Op::dropout, {contiguous(x)});
  call.require_floating();
  const Tensor y = empty(x.shape(), call.dtype(), x.device());
  if (y.numel() > 0) call.backend().run(kernels::Dropout{flat_of(y), call[0].data(), mask});
  return call.record(y, keep::nothing, [mask](const Backward& b) -> Gradients { return {apply_mask(b.dy(), mask)}; });
}

Tensor dropout(const Tensor& x, double p, bool training) {
  return detail::apply_mask(x, detail::draw_mask("dropout", training || !(p >= 0 && p <= 1) ? p : 0, x.numel()));
}

}  // namespace halfstep
