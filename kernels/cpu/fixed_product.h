// Products in 16-bit fixed point. An instruction of AVX2 multiplies twice as many such integers as floats.
#pragma once

#include "halfstep/kernels/cpu/gemm.h"

namespace halfstep::kernels::cpu {

/// Runs a large 16-bit `product` if `Probing` is on, the processor has nothing beyond AVX2, and integers can stand for
/// the values. Returns whether it did.
bool multiply_in_fixed_point(const Product& product);

}  // namespace halfstep::kernels::cpu
