// What comes before and after the engine in `backward` and `grad`. The scaler shares it.
#pragma once

#include <vector>

#include "halfstep/autograd/engine.h"
#include "halfstep/autograd/grad.h"

namespace halfstep::detail {

void require_one_element(const char* caller, const Tensor& loss);

// These check their arguments.
Pass plan_backward(const Tensor& loss);
Pass plan_grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs, const GradOptions& options);

/// `grad_outputs`, with ones for those left out.
std::vector<Tensor> seeds_for(const Pass& pass, std::vector<Tensor> grad_outputs);

/// The strides in which a target's gradient is handed out: those of the target itself, if it is dense.
Shape gradient_strides(const Edge& target);

/// Whether `.lean` saves on a tensor. Small ones, such as biases and gains, weigh nothing and stay in FP32.
inline bool is_worth_shrinking(const Shape& shape, DType dtype) { return dtype != float64 && shape.numel() >= 4096; }

/// That in which a target's gradient is handed out: FP32 or wider or, if it is lean, BF16, which has the same range.
DType gradient_dtype(const Edge& target, bool lean);

/// Gives each gradient that dtype. Those off the tape get `gradient_strides` and memory of their own. With a factor
/// they must all be on its device, and it and `overflowed` are as for `Backend::convert`.
void tidy_gradients(const Pass& pass, std::vector<Tensor>& gradients, const Tensor& factor = {},
                    double* overflowed = nullptr, bool lean = false);

/// Gives zeros to each leaf that was reached only through a zero derivative.
std::vector<Tensor> with_zeros_where_reached(const Pass& pass, std::vector<Tensor> gradients);

/// Adds to the leaves' gradients.
void deliver(const Pass& pass, std::vector<Tensor> gradients);

/// Replaces undefined gradients by zeros.
std::vector<Tensor> with_zeros(std::vector<Tensor> gradients, const std::vector<Tensor>& inputs);

}  // namespace halfstep::detail
