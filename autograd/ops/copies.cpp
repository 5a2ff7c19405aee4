#include "halfstep/autograd/ops/copies.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "halfstep/autograd/call.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

Tensor cast(const Tensor& x, DType dtype) {
  if (x.defined() && x.dtype() == dtype) return x;
  const Call call(Op::cast, {x});
  if (is_floating(dtype)) return call.record(copy_of(x, dtype), keep::nothing, pass_through);
  if (dtype == boolean) return call.unrecorded(copy_of(x, dtype));  // A comparison with zero.
  return call.record(copy_of(x, dtype), keep::nothing, [dtype](const Backward& /*backward*/) -> Gradients {
    fail("cast: a cast to {} has no derivative. If the result is meant as a constant, cast hs::detach(x).", dtype);
  });
}

Tensor to(const Tensor& x, Device device) {
  const Call call(Op::to, {x});
  if (x.device() == device) return x;
  return call.record(copy_to_device(x, device), keep::nothing,
                     [from = x.device()](const Backward& b) -> Gradients { return {to(b.dy(), from)}; });
}

Tensor clone(const Tensor& x) {
  const Call call(Op::clone, {x});
  return call.record(copy_of(x, x.dtype()), keep::nothing, pass_through);
}

Tensor detail::with_strides(const Tensor& x, const Shape& strides) {
  if (has_strides(x, strides)) return x;
  const Call call(Op::clone, {x});
  return call.record(copy_of(x, x.dtype(), strides), keep::nothing, pass_through);
}

Tensor contiguous(const Tensor& x) { return with_strides(x, contiguous_strides(x.shape())); }
Tensor detail::channels_last(const Tensor& x) { return with_strides(x, channels_last_strides(x.shape())); }
Tensor detach(const Tensor& x) { return alias(x); }

bool all_finite(const std::vector<Tensor>& tensors) {
  std::map<int, std::vector<Tensor>> by_device;
  for (const Tensor& tensor : tensors) {
    by_device[tensor.device().is_cpu() ? -1 : tensor.device().index()].push_back(tensor);
  }
  return std::ranges::all_of(
      by_device, [](const auto& group) { return finite_check(group.second, group.second[0].device()).item() == 0; });
}

bool all_finite(const Tensor& tensor) { return all_finite(std::vector{tensor}); }

bool assign(const std::vector<Tensor>& tensors, const std::vector<Tensor>& values) {
  require(tensors.size() == values.size(), "assign: {} tensors need as many values, got {}", tensors.size(),
          values.size());
  std::unordered_set<const Storage*> written;
  for (const Tensor& tensor : tensors) written.insert(tensor.impl().storage.get());

  // Values are judged as they will be stored, and set aside if a write could reach them before they are read.
  std::vector<Tensor> staged;
  std::vector<Tensor> for_trainable;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    const Tensor& value = values[i];
    require(broadcast(tensor.shape(), value.shape()) == tensor.shape(),
            "assign: a value of shape {} does not fit tensor {}, of shape {}", value.shape(), i, tensor.shape());
    require(tensor.device() == value.device(),
            "assign: tensor {} is on {} and its value on {}. Move the value with hs::to.", i, tensor.device(),
            value.device());
    require(!repeats_elements(tensor.shape(), tensor.strides()),
            "assign: tensor {} is an expanded view, whose elements share memory. Assign to what it views, or clone it.",
            i);
    const Storage& source = *value.impl().storage;
    const bool may_overlap = written.contains(&source) || source.is_exposed() || tensor.impl().storage->is_exposed();
    staged.push_back(may_overlap || value.dtype() != tensor.dtype() ? copy_of(value, tensor.dtype()) : value);
    if (tensor.requires_grad()) for_trainable.push_back(staged.back());
  }
  if (!all_finite(for_trainable)) return false;

  for (std::size_t i = 0; i < tensors.size(); ++i) {
    copy_into(tensors[i], staged[i]);
    tensors[i].impl().storage->mark_written();
  }
  return true;
}

bool assign(const Tensor& tensor, const Tensor& value) { return assign(std::vector{tensor}, std::vector{value}); }

}  // namespace halfstep
