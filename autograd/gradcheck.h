#pragma once

#include <functional>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep {

struct GradcheckOptions {
  /// Derivatives are checked from the first up to this one.
  int order = 1;
  double eps = 1e-6;
  double atol = 1e-7;
  double rtol = 1e-5;
};

/// Compares the derivatives of `function` with central differences, along a random direction for each input that
/// requires a gradient. Those inputs must be FP64. It returns true, or throws with the order, the input and both
/// values. It also throws if the derivative is not linear in its cotangent. Every call of `function` gets the same
/// random numbers, and the generator is left as it was.
bool gradcheck(const std::function<Tensor(const std::vector<Tensor>&)>& function, const std::vector<Tensor>& inputs,
               const GradcheckOptions& options = {});

}  // namespace halfstep
