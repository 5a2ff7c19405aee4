// Derivatives of derivatives in FP16.
//
// One loss scale cannot serve them. If a gradient was made at scale S, a pass that differentiates it enters its ops at
// 1 / S of its own scale, so the two scales cancel, and FP16 loses what is left. Here no scale outlives an op. Between
// ops, gradients are true-valued and FP32. A kernel that needs FP16 gets its gradient at a scale that is measured from
// that very tensor, and its results are divided by the scale at once. So every FP16 gradient starts in the middle of
// the format's range, at any order and for any size of loss.
#pragma once

#include "halfstep/autograd/tape.h"

namespace halfstep::detail {

/// x times an FP32 or FP64 scalar, rounded once to `dtype`, with `strides` if they are given. The scalar is a constant.
Tensor rescale(const Tensor& x, const Tensor& factor, DType dtype, const std::optional<Shape>& strides = {});

/// Runs a node's derivative on true-valued gradients, in FP32 or wider, and returns true-valued ones. `op_scale`, if
/// defined, is a scalar that lowers the scale.
Gradients differentiate_scaled(const std::shared_ptr<Node>& node, std::vector<Tensor> cotangents,
                               const std::vector<bool>& wanted, const Tensor& op_scale);

}  // namespace halfstep::detail
