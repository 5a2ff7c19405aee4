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

ContextGuard::ContextGuard(Context replacement) : saved_(std::exchange(context(), std::move(replacement))) {}

ContextGuard::~ContextGuard() { context() = std::move(saved_); }

}  // namespace detail
}  // namespace halfstep
