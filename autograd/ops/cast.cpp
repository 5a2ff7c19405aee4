#include "halfstep/autograd/ops/cast.h"

#include <algorithm>
#include <map>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

namespace {

/// A write into the copy of a parameter or a buffer would not reach it, and `assign` must know.
Tensor in_place_of(const Tensor& x, Tensor copy) {
  if (x.impl().role == Role::state) copy.impl().storage->original = x.impl().storage;
  return copy;
}

}  // namespace

Tensor cast(const Tensor& x, DType dtype) {
  if (x.defined() && x.dtype() == dtype) return x;
  const Call call(Op::cast, {x});
  const Tensor copy = in_place_of(x, copy_of(x, dtype));
  if (is_floating(dtype)) return call.record(copy, keep::nothing, pass_through);
  if (dtype == boolean) return call.unrecorded(copy);  // A comparison with zero.
  return call.record(copy, keep::nothing, [dtype](const Backward& /*backward*/) -> Gradients {
    fail("cast: a cast to {} has no derivative. If the result is meant as a constant, cast hs::detach(x).", dtype);
  });
}

Tensor to(const Tensor& x, Device device) {
  const Call call(Op::to, {x});
  if (x.device() == device) return x;
  return call.record(in_place_of(x, copy_to_device(x, device)), keep::nothing,
                     [from = x.device()](const Backward& b) -> Gradients { return {to(b.dy(), from)}; });
}

Tensor clone(const Tensor& x) {
  const Call call(Op::clone, {x});
  return call.record(copy_of(x, x.dtype()), keep::nothing, pass_through);
}

Tensor detail::with_strides(const Tensor& x, const Shape& strides) {
  if (has_strides(x, strides)) return x;
  const Call call(Op::clone, {x});
  return call.record(in_place_of(x, copy_of(x, x.dtype(), strides)), keep::nothing, pass_through);
}

Tensor contiguous(const Tensor& x) { return with_strides(x, contiguous_strides(x.shape())); }
Tensor detail::channels_last(const Tensor& x) { return with_strides(x, channels_last_strides(x.shape())); }
Tensor detach(const Tensor& x) { return alias(x, x.shape(), x.strides()); }

bool all_finite(const std::vector<Tensor>& tensors) {
  std::map<int, std::vector<Tensor>> by_device;
  for (const Tensor& tensor : tensors) {
    by_device[tensor.device().is_cpu() ? -1 : tensor.device().index()].push_back(tensor);
  }
  return std::ranges::all_of(
      by_device, [](const auto& group) { return finite_check(group.second, group.second[0].device()).item() == 0; });
}

bool all_finite(const Tensor& tensor) { return all_finite(std::vector{tensor}); }

}  // namespace halfstep
