// Matrix products. In 16 bits they accumulate in FP32 and round once.
#pragma once

#include <string>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// a: (..., M, K) and b: (..., K, N), with the leading dimensions broadcast. A vector is a row on the left and a column
/// on the right.
Tensor matmul(const Tensor& a, const Tensor& b);

/// x weight^T + bias, for x: (..., K), weight: (N, K) and bias: (N).
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// Einstein's sum, as in "bhqd,bhkd->bhqk", with PyTorch's rules for "..." and for a missing "->". The operands are
/// multiplied from left to right, by matmuls.
Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands);

namespace detail {

/// `linear` with each of several row-major weights, as one matmul. The results are views of its columns.
std::vector<Tensor> joint_linear(const Tensor& x, const std::vector<Tensor>& weights);

}  // namespace detail
}  // namespace halfstep
