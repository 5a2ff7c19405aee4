// The bookkeeping for an optimizer that estimates curvature. Hv is the gradient of (gradient . v): a second backward
// pass, through the first. Its estimates are summed over micro-batches, and checked, as gradients are.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "halfstep/amp/scaling/scaler.h"
#include "halfstep/optim/backward_graph.h"

namespace halfstep::detail {

struct Slot;

class Curvature {
 public:
  using Estimator = std::function<std::vector<Tensor>(const optim::BackwardGraph&)>;

  Curvature(std::string optimizer, const optim::CurvatureOptions& options);
  Curvature(const Curvature&) = delete;
  Curvature& operator=(const Curvature&) = delete;
  ~Curvature() { scaler.impl().detach(); }

  bool is_due(std::int64_t step) const { return step % options.update_every == 0; }

  /// An estimate for each slot that has a gradient, which is still on the tape. `run` says how to run a second pass.
  std::vector<Tensor> estimate(const std::vector<Slot>& slots, const std::vector<Tensor>& gradients, std::int64_t step,
                               const ScaledRun& run, const Estimator& estimator) const;

  /// Notes a pass whose `gradients` are about to be delivered. `estimates` is empty if none was due.
  static void accumulate(std::vector<Slot>& slots, const std::vector<Tensor>& gradients,
                         const std::vector<Tensor>& estimates);

  /// Throws if some gradient came from another pass. Otherwise it returns the estimates' sum of squares.
  Tensor check(const std::vector<Slot>& slots, Device device) const;

  std::string optimizer;
  optim::CurvatureOptions options;
  /// Of the signs.
  std::uint64_t seed = rng_state().seed;
  /// A second pass overflows at other scales than the first, so it has a scaler of its own.
  amp::GradScaler scaler{{.init_scale = 1}};
};

}  // namespace halfstep::detail
