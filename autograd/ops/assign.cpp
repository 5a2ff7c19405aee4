// The one write in place. The tape never sees it, so most of this file is about when that would matter.
#include <unordered_set>
#include <utility>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

namespace {

void check_fit(std::size_t i, const Tensor& tensor, const Tensor& value) {
  require(broadcast(tensor.shape(), value.shape()) == tensor.shape(),
          "assign: a value of shape {} does not fit tensor {}, of shape {}", value.shape(), i, tensor.shape());
  require(tensor.device() == value.device(),
          "assign: tensor {} is on {} and its value on {}. Move the value with hs::to.", i, tensor.device(),
          value.device());
  require(!repeats_elements(tensor.shape(), tensor.strides()),
          "assign: tensor {} is an expanded view, whose elements share memory. Assign to what it views, or clone it.",
          i);
}

// A graph that has been freed throws if it is differentiated again, so it cannot give a wrong gradient.
void check_tape_stays_true(std::size_t i, const Tensor& tensor, const Tensor& value) {
  if (const auto producer = tensor.impl().storage->producer.lock(); producer && !producer->is_freed()) {
    fail(
        "assign: tensor {} is, or shares memory with, the result of {} on the tape, whose gradient would ignore the "
        "write. Make a new tensor: x = hs::where(mask, value, x), hs::masked_fill or hs::cat. To change a parameter, "
        "assign to the parameter itself; for a copy that is off the tape, take hs::clone(hs::detach(x)).",
        i, name_of(producer->op));
  }
  require(tensor.impl().role != Role::value || !is_recorded({&value, 1}) || value.impl().edge.node->is_freed(),
          "assign: the value for tensor {} is on the tape, and no gradient would reach it through the write. Build the "
          "tensor with hs::stack, hs::cat or hs::where or, if no gradient is wanted, assign hs::detach(value).",
          i);
}

void check_write_is_seen(std::size_t i, const Tensor& tensor) {
  require(tensor.impl().role != Role::value || tensor.impl().storage->original.expired(),
          "assign: tensor {} is a copy that reshape, flatten, contiguous, cast or to had to make, so the write would "
          "not reach the original. Write hs::assign(x, hs::reshape(value, x.shape())) or, if a copy is meant, "
          "hs::clone it first.",
          i);
  require(
      !tensor.is_sole_owner() || tensor.numel() == 0,
      "assign: tensor {} is a temporary that shares memory with no other tensor, so the write would be lost. Assign "
      "to the tensor itself or to a view of it, such as hs::slice or hs::select, or write x = hs::where(mask, "
      "value, x).",
      i);
}

/// Whether to write, as a boolean that stays on the device.
Tensor gate_for(const std::vector<Tensor>& must_be_finite) {
  const Tensor& wanted = *context().write_if;
  if (must_be_finite.empty()) return wanted;
  return logical_and(wanted, finite_check(must_be_finite, wanted.device()) == 0);
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): a temporary that is taken by value has no second handle.
bool assign(std::vector<Tensor> tensors, const std::vector<Tensor>& values) {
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
    check_fit(i, tensor, value);
    check_tape_stays_true(i, tensor, value);
    check_write_is_seen(i, tensor);
    const Storage& source = *value.impl().storage;
    const bool may_overlap = written.contains(&source) || source.is_exposed() || tensor.impl().storage->is_exposed();
    staged.push_back(may_overlap || value.dtype() != tensor.dtype() ? copy_of(value, tensor.dtype()) : value);
    if (tensor.requires_grad() && tensor.impl().role != Role::value) for_trainable.push_back(staged.back());
  }
  const Tensor gate = context().write_if != nullptr ? gate_for(for_trainable) : Tensor();
  if (!gate.defined() && !all_finite(for_trainable)) return false;

  for (std::size_t i = 0; i < tensors.size(); ++i) {
    copy_into(tensors[i], gate.defined() ? where(gate, staged[i], alias(tensors[i])) : staged[i]);
    tensors[i].impl().storage->mark_written();
  }
  return true;
}

bool assign(Tensor tensor, const Tensor& value) {
  std::vector<Tensor> one;
  one.push_back(std::move(tensor));
  return assign(std::move(one), std::vector{value});
}

}  // namespace halfstep
