#include "halfstep/autograd/op_scaling.h"

#include <array>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"

namespace halfstep::detail {
namespace {

/// These derivatives take an FP32 gradient whatever their tensors are, and then compute in FP32.
bool takes_wide_gradient(Op op) {
#define HALFSTEP_OP(name) Op::name,
  constexpr std::array ops = {HALFSTEP_ELEMENTWISE_OPS(HALFSTEP_OP) Op::cast,
                              Op::to,
                              Op::clone,
                              Op::reshape,
                              Op::permute,
                              Op::expand,
                              Op::slice,
                              Op::slice_backward,
                              Op::cat,
                              Op::gather,
                              Op::scatter_add,
                              Op::dropout,
                              Op::sum,
                              Op::mean,
                              Op::amax,
                              Op::amin,
                              Op::cumsum,
                              Op::softmax,
                              Op::log_softmax,
                              Op::layer_norm,
                              Op::group_norm,
                              Op::interpolate,
                              Op::avg_pool2d,
                              Op::adaptive_avg_pool2d,
                              Op::resample_backward,
                              Op::unscale};
#undef HALFSTEP_OP
  return std::ranges::count(ops, op) > 0;
}

}  // namespace

Tensor rescale(const Tensor& x, const Tensor& factor, DType dtype, const std::optional<Shape>& strides) {
  const Call call(Op::unscale, {x});
  const Tensor here = to(factor, x.device());
  const Tensor y = empty(x.shape(), dtype, x.device(), strides ? *strides : dense_strides(x));
  map_into(y, kernels::formula::Mul(), widened(promote(x.dtype(), dtype)),
           std::array{view_of(x), view_of(here, x.shape())});
  return call.record(y, keep::nothing,
                     [own = x.dtype()](const Backward& b) -> Gradients {
                       return {rescale(b.dy(), b.constant(0), b.gradient_dtype(own))};
                     },
                     {here});
}

Gradients differentiate_scaled(const std::shared_ptr<Node>& node, std::vector<Tensor> cotangents,
                               const std::vector<bool>& wanted, const Tensor& op_scale) {
  if (takes_wide_gradient(node->op) || !(node->gives_fp16() || node->reads_fp16())) {
    return node->derivative(Backward(node, cotangents, wanted, /*stays_wide=*/true));
  }

  const Device device = node->outputs[0].device;
  const Tensor scale = empty({}, float32, device);
  const Tensor inverse = empty({}, float32, device);
  double count = 0;
  for (const Tensor& gradient : cotangents) count += gradient.defined() ? static_cast<double>(gradient.numel()) : 0;
  const Tensor squares = sum_of_squares(cotangents, device);
  const Tensor lowered = op_scale.defined() ? to(op_scale, device) : op_scale;
  kernels::backend(device).decide(kernels::ChooseOpScale{data_of<double>(squares), count, data_of<double>(lowered),
                                                         data_of<float>(scale), data_of<float>(inverse)});

  for (std::size_t i = 0; i < cotangents.size(); ++i) {
    if (cotangents[i].defined()) cotangents[i] = rescale(cotangents[i], scale, node->outputs[i].dtype);
  }
  Gradients gradients = node->derivative(Backward(node, cotangents, wanted));
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const bool is_used = gradients[i].defined() && wanted[i];
    gradients[i] = is_used ? rescale(gradients[i], inverse, widened(gradients[i].dtype())) : Tensor();
  }
  return gradients;
}

}  // namespace halfstep::detail
