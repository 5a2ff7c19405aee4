// Matmuls with a matrix of signs, such as a probe of AdaHessian. They are two of the nine matmuls that a linear layer
// costs it, and need no multiplication.
#pragma once

#include "halfstep/kernels/cpu/matmul/gemm.h"

namespace halfstep::kernels::cpu {

/// Runs `matmul` if it is large, not in FP64, and all elements of its b have one magnitude. Returns whether it did.
bool multiply_by_signs(const Matmul& matmul);

}  // namespace halfstep::kernels::cpu
