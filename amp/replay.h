// Running part of a training step again, to look at it.
#pragma once

#include <optional>

#include "halfstep/amp/autocast.h"
#include "halfstep/core/random.h"

namespace halfstep::detail {

/// While it lives, ops draw the random numbers that follow `start`, and batch norm tracks nothing. Afterwards the
/// generator is as it was before.
class ReplayGuard {
 public:
  [[nodiscard]] explicit ReplayGuard(const RngState& start) : context_(replaying()) { set_rng_state(start); }

 private:
  static Context replaying() {
    Context copy = context();
    copy.replaying = true;
    return copy;
  }

  RngGuard rng_;
  ContextGuard context_;
};

/// Every op in FP32, even under an Autocast that is opened later and inherits this one's policy.
[[nodiscard]] inline amp::Autocast all_in_fp32(const std::shared_ptr<const ModuleTree>& model) {
  return amp::Autocast(float32, {.policy = amp::Policy().for_model(model).keep_fp32("*")});
}

}  // namespace halfstep::detail
