#include "halfstep/autograd/dispatch/call.h"

#include "halfstep/autograd/dispatch/weight_cache.h"

namespace halfstep::detail {

Call::Call(Op op, std::vector<Tensor> inputs, Options options) : inside_(op), op_(op), inputs_(std::move(inputs)) {
  bool first = true;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Tensor& input = inputs_[i];
    if (!input.defined()) {
      require(i >= options.optional_from, "{}: tensor argument {} is undefined. Is it a grad() from before backward?",
              name(), i + 1);
      continue;
    }
    if (std::exchange(first, false)) device_ = input.device();
    require(input.device() == device_, "{}: its tensors must be on one device, got {} and {}. Move one with hs::to.",
            name(), device_, input.device());
    dtype_ = promote(dtype_, input.dtype());
    if (SavedTensorHooks* saving_hooks = context().saving_hooks) saving_hooks->watch(input);
  }
  // FP64 and integers are never cast.
  if (inside_.hook && is_floating(dtype_) && dtype_ != float64) insert_casts(options.kernel_widens);
  if (inside_.observer != nullptr) inside_.observer->reads(inputs_);
}

void Call::insert_casts(bool kernel_widens) {
  const std::optional<DType> chosen = inside_.hook->choose(op_, inputs_, dtype_);
  if (!chosen) return;
  dtype_ = *chosen;
  if (kernel_widens) return;
  for (Tensor& input : inputs_) {
    if (input.defined() && is_floating(input.dtype())) input = autocast_copy(input, dtype_);
  }
}

// The copy may be shared, but each use records a cast of its own, so that their gradients meet in FP32.
Tensor autocast_copy(const Tensor& input, DType dtype) {
  if (input.dtype() == dtype) return input;
  Tensor copy = cached_cast(input, dtype);
  if (is_recorded({&input, 1})) {
    record(Op::cast, {&input, 1}, {&copy, 1}, keep::nothing, pass_through);
    copy.impl().edge.node->needs_scaler = dtype == float16;
  }
  if (Observer* watching = observer()) watching->computed({&input, 1}, {&copy, 1});
  return copy;
}

void Call::require_floating() const {
  require(is_floating(inputs_[0].dtype()), "{}: needs a floating tensor, got {}. Convert it with hs::cast.", name(),
          inputs_[0].dtype());
}

void Call::require_one_dtype() const {
  require_floating();
  for (const Tensor& input : inputs_) {
    if (!input.defined()) continue;
    require(input.dtype() == inputs_[0].dtype(),
            "{}: its tensors must have one dtype, got {} and {}. Convert one with hs::cast or, for 16 and 32 bits, run "
            "it under hs::amp::Autocast.",
            name(), inputs_[0].dtype(), input.dtype());
  }
}

Gradients pass_through(const Backward& backward) { return {backward.dy()}; }

}  // namespace halfstep::detail
