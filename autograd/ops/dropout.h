#pragma once

#include "halfstep/core/tensor.h"

namespace halfstep {

/// Zeroes each element with chance `p`, to the nearest 2^-16, and divides the rest by 1 - p. It keeps nothing for
/// backward.
Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);

}  // namespace halfstep
