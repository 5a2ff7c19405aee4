// A whole training step that mends an overflow and tries again. A step that goes well pays for nothing here but a look
// at its verdict: one that does not is skipped whole, so there is nothing to undo.
#pragma once

#include "halfstep/amp/mender.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::detail {

class Stepper {
 public:
  Stepper(optim::Optimizer& optimizer, const amp::MixedPrecision& amp);

  /// Forward, backward and update, without waiting for the device. If it throws, the gradients are as they were.
  void issue(const StepWork& work);
  /// Follows `issue`, or a graph's launch in its place.
  optim::StepResult ask_for_verdict() { return optimizer_.read_verdict(); }
  /// Waits for the verdict and, if it calls for that, mends the overflow and takes the step again.
  optim::StepResult settle(const optim::StepResult& result, const StepWork& work);

 private:
  void issue_or_throw(const StepWork& work);

  optim::Optimizer& optimizer_;
  amp::MixedPrecision amp_;
};

}  // namespace halfstep::detail
