#pragma once

#include "halfstep/amp/overflow/recovery.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::detail {

/// The one training step. `optimizer.step(amp, loss_of)` is `launch`, `status` and `finish` in a row. A StepGraph
/// captures `launch`, and puts `finish` off until the next step. A plain loop calls `backward` and `update` itself.
class Step {
 public:
  using Optimizers = std::vector<std::reference_wrapper<optim::Optimizer>>;

  Step(optim::Optimizer& optimizer, const amp::MixedPrecision& amp) : optimizer_(optimizer), amp_(amp) {
    optimizer.join(amp);
  }

  /// Forward, backward and update, without waiting for the device. If it throws, nothing has changed.
  void launch(const StepWork& work);
  /// With `can_undo` the caller undoes a failure, so a gradient is added to the earlier ones as soon as it is made.
  static void backward(const Tensor& loss, const Optimizers& optimizers, const optim::BackwardOptions& options,
                       bool can_undo = false);
  /// `loss` is only for the record, and may be undefined.
  static void update(optim::Optimizer& optimizer, const Tensor& loss);
  /// Asks for the outcome of the latest update, without waiting for it.
  static optim::StepResult status(OptimizerCore& core);
  /// Waits for that and, if it calls for it, recovers from the overflow and takes the step again.
  optim::StepResult finish(const optim::StepResult& result, const StepWork& work);

  /// Returns `work()`, which may launch the step or finish it. If memory runs out it makes room, and calls it again.
  template <class Work>
  auto within_memory(const Work& work) {
    try {
      return work();
    } catch (const OutOfMemory&) {
      if (!make_room()) throw;
    }
    return work();
  }

 private:
  bool make_room();

  optim::Optimizer& optimizer_;
  amp::MixedPrecision amp_;
};

}  // namespace halfstep::detail
