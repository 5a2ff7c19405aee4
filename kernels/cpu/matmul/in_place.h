// A matmul with no packing, for operands that are in the cache already and in the type of the arithmetic.
#pragma once

#include "halfstep/kernels/cpu/matmul/gemm.h"

namespace halfstep::kernels::cpu {

/// The rows of b and of the result must be dense, and have room up to a multiple of this.
inline constexpr std::int64_t in_place_multiple = 16;

/// On this thread. `a` may have any strides.
void multiply_in_place(const Matmul& matmul);

}  // namespace halfstep::kernels::cpu
