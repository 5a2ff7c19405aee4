#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/optim/optimizer.h"

namespace halfstep::optim {

struct StepGraphOptions {
  /// False takes every step eagerly, with the same result.
  bool capture = true;
  /// Called once, with the reason, if a step on a GPU cannot be captured.
  std::function<void(const std::string&)> on_eager = {};
};

/// Training steps as `optimizer.step(amp, loss_of)` takes them, for a host that must not hold a GPU up. The second
/// batch of each shape is captured as a CUDA graph, and from then on such a step is one launch. On the CPU all are
/// eager.
///
/// A replay does not call `loss_of`, so a number that changes from step to step, such as a term's weight, belongs in
/// the batch. One that differs between a shape's first two steps makes them all eager. A later change is an error when
/// it is seen, at every 256th step. Changes to the parameters, the optimizer, `amp` and training modes are noticed.
class StepGraph {
 public:
  using LossOf = std::function<Tensor(const std::vector<Tensor>& batch)>;

  using BatchOf = std::function<std::vector<Tensor>(std::size_t micro_batch)>;

  /// The optimizer must outlive it.
  StepGraph(Optimizer& optimizer, const amp::MixedPrecision& amp, LossOf loss_of, const StepGraphOptions& options = {});
  StepGraph(const StepGraph&) = delete;
  StepGraph& operator=(const StepGraph&) = delete;
  ~StepGraph();

  /// Launches a step, and returns the result of the one before, if `finish` has not. The batch may be on the CPU, and
  /// is then copied while that one still runs.
  std::optional<StepResult> step(const std::vector<Tensor>& batch);
  /// The same for micro-batches, where `batch_of(i)` has `weights[i]`. One rank of several may have none. The function
  /// may be called again until the step has finished.
  std::optional<StepResult> step(const std::vector<double>& weights, const BatchOf& batch_of);
  /// Waits for the latest step, and recovers if it overflowed. Call it before reading or saving the model.
  std::optional<StepResult> finish();

  /// Steps that were one launch.
  std::int64_t replays() const;

 private:
  class Impl;

  std::unique_ptr<Impl> impl_;
};

}  // namespace halfstep::optim
