// Dropout in two steps, for ops that have it built in.
#pragma once

#include "halfstep/core/tensor.h"
#include "halfstep/kernels/shared/dropout.h"

namespace halfstep::detail {

/// Reserves random numbers for `count` elements, unless `p` is 0.
kernels::DropoutMask draw_mask(const char* op, double p, std::int64_t count);

/// If the mask is on, the result has `dtype`.
Tensor apply_mask(const Tensor& x, const kernels::DropoutMask& mask, std::optional<DType> dtype = {});

}  // namespace halfstep::detail
