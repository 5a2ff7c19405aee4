// A fused op has a plain twin: the same function, made of simpler ops. The twin is its oracle in the tests, and it
// supplies the derivatives that have no fused kernel.
#pragma once

#include <functional>
#include <vector>

#include "halfstep/autograd/tape.h"

namespace halfstep::detail {

/// A kernel records nothing. So where its result may be differentiated, or where there is none, the twin runs.
template <class Kernel, class Plain>
auto kernel_or_twin(const Kernel& kernel, const Plain& twin, bool has_kernel = true) {
  return has_kernel && !context().recording ? kernel() : twin();
}

/// The same values under a node of their own. A pass to that node finds the partial derivative alone, even when one
/// argument was computed from another.
Tensor stand_in(const Tensor& x);

using Twin = std::function<Tensor(const std::vector<Tensor>&)>;

/// The derivative of a fused backward op, which maps (x..., g) to the gradient of `forward(x...)` for each x.
/// `cotangents` are those of its results. The twin's graph is built here and, unless recorded, freed here.
Gradients differentiate_backward(const Twin& forward, const std::vector<Tensor>& xs, const Tensor& g,
                                 const std::vector<Tensor>& cotangents);

/// That, as the derivative to record for a backward op that keeps its inputs: `count` of x, and then g.
Derivative derivative_by_twin(std::size_t count, Twin forward);

}  // namespace halfstep::detail
