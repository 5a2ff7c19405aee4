// What the built-in optimizers share. Each updates all of its parameters in one kernel, from kernels/shared/updates.h,
// and has the same update in plain ops as that kernel's twin.
#pragma once

#include <functional>
#include <vector>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::detail {

struct FusedUpdate {
  kernels::UpdateRule rule;
  /// Adds a parameter's state to its description.
  std::function<void(const optim::Update&, kernels::Parameter&)> describe_state;
  /// It is told how many updates the parameter has had, and how many of those had a curvature. Both count this one.
  std::function<void(const optim::Update&, double steps, double curved_steps)> twin;

  void run(OptimizerCore& core, const std::vector<optim::Update>& updates) const;
};

/// The address of a state in the parameter's shape, which is in 8 bits if the parameter is lean.
void* moment(const optim::Update& update, const std::string& name);

template <class Options>
void check_adam_options(const char* name, const Options& options) {
  require_below_one(name, "beta1", options.beta1);
  require_below_one(name, "beta2", options.beta2);
  require_positive(name, "eps", options.eps);
}

}  // namespace halfstep::detail
