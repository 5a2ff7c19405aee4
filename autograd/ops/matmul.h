// Matrix products. In 16 bits they accumulate in FP32 and round once.
#pragma once

#include "halfstep/core/tensor.h"

namespace halfstep {

/// a: (..., M, K) and b: (..., K, N), with the leading dimensions broadcast. A vector is a row on the left and a column
/// on the right.
Tensor matmul(const Tensor& a, const Tensor& b);

/// x weight^T + bias, for x: (..., K), weight: (N, K) and bias: (N).
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace halfstep
