#pragma once

#include "halfstep/core/tensor.h"

namespace halfstep {

/// Zeroes each element with chance `p`, to the nearest 2^-16, and divides the rest by 1 - p. It keeps nothing for
/// backward.
Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);

namespace detail {

/// x + dropout(y) and relu(dropout(x)), each in one pass.
Tensor add_dropout(const Tensor& x, const Tensor& y, double p, bool training);
Tensor relu_dropout(const Tensor& x, double p, bool training);

}  // namespace detail
}  // namespace halfstep
