// Matmuls with a matrix that is mostly zeros, such as the result of a ReLU or the gradient that passes back through
// one. They are four of the six matmuls of T5's feed-forward layer.
#pragma once

#include "halfstep/kernels/cpu/matmul/gemm.h"

namespace halfstep::kernels::cpu {

/// Runs `matmul` if it is large, not in FP64, and no more than `density` of a sample of its a or its b is nonzero.
/// Returns whether it did.
bool multiply_sparse(const Matmul& matmul, double density);

}  // namespace halfstep::kernels::cpu
