#include "halfstep/optim/optimizer_core.h"

#include <cstring>

#include "halfstep/amp/master_weights.h"
#include "halfstep/autograd/dispatch/weight_cache.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"

namespace halfstep::detail {

OptimizerCore::OptimizerCore(optim::OptimizerOptions options, const std::optional<amp::GradScaler>& given)
    : options(std::move(options)),
      scaler(given ? *given : amp::GradScaler()),
      was_given_scaler(given),
      always_scales(given),
      pass_scaler(scaler) {
  if (const auto& wanted = this->options.curvature) {
    curvature = std::make_unique<Curvature>(this->options.name, *wanted);
  }
  scaler.impl().attach();
}

void OptimizerCore::note_written(const Slot& slot) {
  slot.parameter.impl().storage->mark_written();
  if (!slot.copy.defined()) return;
  slot.copy.impl().storage->mark_written();
  offer_cast(slot.parameter, slot.copy);
}

void OptimizerCore::use_scaler(const amp::GradScaler& other) {
  other.impl().attach();
  scaler.impl().detach();
  scaler = pass_scaler = other;
  always_scales = true;
  ++generation;
}

bool OptimizerCore::drop_copies() {
  keeps_copies = false;
  bool had_any = false;
  for (Slot& slot : slots) had_any = std::exchange(slot.copy, {}).defined() || had_any;
  generation += had_any ? 1 : 0;
  return had_any;
}

Tensor Slot::state_tensor(const std::string& name, const Shape& shape, DType dtype) {
  const Shape strides = shape == parameter.shape() ? parameter.strides() : contiguous_strides(shape);
  const auto found = state.find(name);
  if (found == state.end()) {
    return state[name] =
               counted_as(&MemoryUse::optimizer_state, zeros_with_strides(shape, dtype, parameter.device(), strides));
  }
  Tensor& tensor = found->second;
  require(tensor.shape() == shape,
          "step: the optimizer's state '{}' has shape {}, not {}. Was it saved with other options?", name,
          tensor.shape(), shape);
  return tensor = counted_as(&MemoryUse::optimizer_state,
                             with_strides(cast(to(tensor, parameter.device()), dtype), strides));
}

void Slot::drop_gradient() {
  parameter.zero_grad();
  own_passes = 0;
  curvature = {};
}

const kernels::StepState& StepStatus::get() {
  if (!state_) {
    const std::vector<double> values = reading_();
    std::memcpy(static_cast<void*>(&state_.emplace()), values.data(), sizeof(kernels::StepState));
  }
  return *state_;
}

void OptimizerCore::on_master_weights(const std::vector<optim::Update>& updates, const std::function<void()>& update) {
  const auto stamp = [](const Tensor& t) { return std::pair(t.impl().storage->serial(), t.impl().storage->version()); };
  std::vector<Slot*> narrow;
  for (const optim::Update& entry : updates) {
    Slot& slot = *entry.slot;
    if (!is_16_bit(slot.parameter.dtype())) slot.master = {};
    if (!is_16_bit(slot.parameter.dtype())) continue;
    const bool is_current = slot.rounded == stamp(slot.parameter) && !slot.parameter.impl().storage->is_exposed();
    if (!is_current || !slot.master.defined()) {
      counted_as(&MemoryUse::optimizer_state, master_of(slot.parameter, slot.master));
    }
    slot.rounded = stamp(slot.master);
    slot.copy = {};
    narrow.push_back(&slot);
  }
  const auto swap_data = [&] {
    for (const Slot* slot : narrow) {
      TensorImpl& a = slot->parameter.impl();
      TensorImpl& b = slot->master.impl();
      std::swap(a.storage, b.storage);
      std::swap(a.dtype, b.dtype);
      std::swap(a.offset, b.offset);
    }
  };
  swap_data();
  try {
    update();
  } catch (...) {
    swap_data();
    throw;
  }
  swap_data();

  std::vector<kernels::Conversion> roundings;
  for (Slot* slot : narrow) {
    if (slot->rounded == stamp(slot->master)) continue;
    roundings.push_back({flat_of(slot->parameter), rows_of(slot->master)});
    slot->parameter.impl().storage->mark_written();
    slot->rounded = stamp(slot->parameter);
  }
  backend_of(updates[0].parameter).convert(roundings, nullptr, nullptr);
}

void OptimizerCore::require_state_written() const {
  for (const Slot& slot : slots) {
    for (const auto& [name, state] : slot.state) {
      const Storage& storage = *state.impl().storage;
      require(!std::exchange(state.impl().was_rebound, false) || storage.version() > 0 || storage.is_exposed(),
              "{0}: its update gave the handle of state '{1}' another tensor, and never wrote the state, so each step "
              "would start afresh. In place of {1} = value, write hs::assign({1}, value).",
              options.name, name);
    }
  }
}

}  // namespace halfstep::detail
