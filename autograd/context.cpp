#include "halfstep/autograd/context.h"

#include <utility>

#include "halfstep/autograd/weight_cache.h"

namespace halfstep {

NoGrad::NoGrad()
    : was_recording_(std::exchange(detail::context().recording, false)),
      was_inference_(std::exchange(detail::context().inference, true)) {}

NoGrad::~NoGrad() {
  detail::context().recording = was_recording_;
  detail::context().inference = was_inference_;
  if (!was_inference_) detail::release_weight_copies();
}

namespace detail {

Context& context() {
  thread_local Context current;
  return current;
}

const std::string& module_path() {
  static const std::string outside;
  return context().scope ? context().scope->path : outside;
}

Postponed::Postponed() : outer_(std::exchange(context().postponed, this)) {}
Postponed::~Postponed() { context().postponed = outer_; }

void Postponed::side_effect(Effect effect) {
  if (context().replaying) return;
  if (context().postponed == nullptr) return effect({});
  context().postponed->effects_.push_back(std::move(effect));
}

void Postponed::run(const Tensor& veto) {
  context().postponed = outer_;
  for (Effect& effect : std::exchange(effects_, {})) veto.defined() ? effect(veto) : side_effect(std::move(effect));
}

ContextGuard::ContextGuard(Context replacement) : saved_(std::exchange(context(), std::move(replacement))) {}

ContextGuard::~ContextGuard() { context() = std::move(saved_); }

}  // namespace detail
}  // namespace halfstep
