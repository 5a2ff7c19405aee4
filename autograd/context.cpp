#include "halfstep/autograd/context.h"

#include <algorithm>
#include <utility>

#include "halfstep/autograd/dispatch/weight_cache.h"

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

ThreadState& thread_state() {
  thread_local ThreadState current;
  return current;
}

const std::string& module_path() {
  static const std::string outside;
  return context().scope ? context().scope->path : outside;
}

DeferredEffects::DeferredEffects() : outer_(std::exchange(context().deferred, this)) {}
DeferredEffects::~DeferredEffects() { context().deferred = outer_; }

void DeferredEffects::side_effect(Effect effect) {
  if (context().is_rerun) return;
  if (context().deferred == nullptr) return effect({});
  context().deferred->effects_.push_back(std::move(effect));
}

void DeferredEffects::run(const Tensor& veto) {
  context().deferred = outer_;
  for (Effect& effect : std::exchange(effects_, {})) veto.defined() ? effect(veto) : side_effect(std::move(effect));
}

ContextGuard::ContextGuard(Context replacement) : saved_(std::exchange(context(), std::move(replacement))) {}

ContextGuard::~ContextGuard() { context() = std::move(saved_); }

Rerun::Rerun(Snapshot snapshot) : context_(std::move(snapshot.context)), swaps_(std::move(snapshot.swaps)) {
  context().is_rerun = true;
  context().saving_hooks = nullptr;
  context().deferred = nullptr;
  set_rng_state(snapshot.rng);
  // Of two copies of one thing, the earlier wins.
  std::for_each(swaps_.rbegin(), swaps_.rend(), [](std::function<void()>& swap) { swap(); });
}

Rerun::~Rerun() {
  for (std::function<void()>& swap : swaps_) swap();
}

}  // namespace detail
}  // namespace halfstep
