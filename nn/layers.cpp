#include "halfstep/nn/layers.h"

#include <cmath>

#include "halfstep/autograd/ops/copies.h"
#include "halfstep/autograd/ops/dropout.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/indexing.h"
#include "halfstep/autograd/ops/matmul.h"
#include "halfstep/core/check.h"

namespace halfstep::nn {
namespace {

/// Uniform within 1 / sqrt(fan_in) of zero.
Tensor uniform(const Shape& shape, std::int64_t fan_in) {
  const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
  return rand(shape) * (2 * bound) - bound;
}

Tensor initial_matrix(std::int64_t inputs, std::int64_t outputs) {
  require(inputs > 0 && outputs > 0, "Linear: its sizes must be above 0, got {} and {}", inputs, outputs);
  return uniform({outputs, inputs}, inputs);
}

Tensor initial_filter(std::int64_t inputs, std::int64_t outputs, Size2d kernel, std::int64_t groups) {
  require(inputs > 0 && outputs > 0 && kernel.height > 0 && kernel.width > 0,
          "Conv2d: its sizes must be above 0, got {} and {} channels and a kernel of {} by {}", inputs, outputs,
          kernel.height, kernel.width);
  require(groups > 0 && inputs % groups == 0 && outputs % groups == 0,
          "Conv2d: {} groups do not divide both {} and {} channels", groups, inputs, outputs);
  const Shape shape = {outputs, inputs / groups, kernel.height, kernel.width};
  return detail::channels_last(uniform(shape, shape.numel() / outputs));
}

}  // namespace

Linear::Linear(std::int64_t inputs, std::int64_t outputs, const LinearOptions& options)
    : weight(add_parameter("weight", initial_matrix(inputs, outputs))),
      bias(options.bias ? add_parameter("bias", uniform({outputs}, inputs)) : Tensor()) {}

Linear::Linear(const Tensor& weight, const Tensor& bias)
    : weight(add_parameter("weight", weight)), bias(bias.defined() ? add_parameter("bias", bias) : Tensor()) {}

Tensor Linear::forward(const Tensor& x) const { return linear(x, weight, bias); }

Conv2d::Conv2d(std::int64_t inputs, std::int64_t outputs, Size2d kernel, const Conv2dOptions& options)
    : weight(add_parameter("weight", initial_filter(inputs, outputs, kernel, options.groups))),
      bias(options.bias ? add_parameter("bias", uniform({outputs}, weight.numel() / outputs)) : Tensor()),
      options_(options) {}

Tensor Conv2d::forward(const Tensor& x) const {
  return conv2d(x, weight, {bias, options_.stride, options_.padding, options_.dilation, options_.groups});
}

BatchNorm2d::BatchNorm2d(std::int64_t channels, const BatchNormOptions& options)
    : weight(add_parameter("weight", ones({channels}))),
      bias(add_parameter("bias", zeros({channels}))),
      running_mean(add_buffer("running_mean", zeros({channels}))),
      running_var(add_buffer("running_var", ones({channels}))),
      num_batches_tracked(add_buffer("num_batches_tracked", zeros({}, {.dtype = int64}))),
      options_(options) {
  stay_wide();
}

Tensor BatchNorm2d::forward(const Tensor& x, const BatchNormTail& tail) const {
  require(x.dim() == 4, "BatchNorm2d: needs an input (N, C, H, W), got {}", x.shape());
  return detail::fused_batch_norm(x,
                                  {weight, bias, running_mean, running_var, num_batches_tracked,
                                   is_training() && !is_frozen(), options_.momentum, options_.eps},
                                  tail);
}

RMSNorm::RMSNorm(std::int64_t width, const RmsNormOptions& options)
    : weight(add_parameter("weight", ones({width}))), options_(options) {}

Tensor RMSNorm::forward(const Tensor& x) const {
  return rms_norm(x, weight.shape(), {weight, options_.eps, options_.feeds_matmul});
}

Embedding::Embedding(std::int64_t count, std::int64_t width) : Embedding(randn({count, width})) {}
Embedding::Embedding(const Tensor& weight) : weight(add_parameter("weight", weight)) {}

Tensor Embedding::forward(const Tensor& ids) const { return embedding(ids, weight); }

Dropout::Dropout(double p) : p_(p) {
  require(p >= 0 && p <= 1, "Dropout: the probability must be from 0 to 1, got {}", p);
}

Tensor Dropout::forward(const Tensor& x) const { return dropout(x, p_, is_training()); }

}  // namespace halfstep::nn
