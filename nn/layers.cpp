#include "halfstep/nn/layers.h"

#include <cmath>

#include "halfstep/amp/module_tree.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/fused/dropout.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/autograd/ops/matmul.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/core/capture.h"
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

/// A frozen weight that Autocast would cast at every use becomes that copy. Without Autocast it is widened for the
/// call.
Tensor held_once(const Tensor& weight, const Tensor& x) {
  const auto& hook = detail::context().cast_hook;
  const std::optional<DType> dtype = hook ? hook->choose(detail::Op::linear, {}, x.dtype()) : std::nullopt;
  if (!dtype || x.dtype() == float64) return is_16_bit(weight.dtype()) ? cast(weight, x.dtype()) : weight;
  if (is_16_bit(*dtype) && weight.dtype() == float32 && detail::graph_inputs() == nullptr) {
    const Tensor rounded = detail::copy_of(weight, *dtype);
    if (all_finite(rounded)) detail::replace_data(weight, rounded, {});
  }
  return weight;
}

Tensor initial_filter(const char* layer, std::int64_t inputs, std::int64_t outputs, Size2d kernel,
                      std::int64_t groups) {
  require(inputs > 0 && outputs > 0 && kernel.height > 0 && kernel.width > 0,
          "{}: its sizes must be above 0, got {} and {} channels and a kernel of {} by {}", layer, inputs, outputs,
          kernel.height, kernel.width);
  require(groups > 0 && inputs % groups == 0 && outputs % groups == 0,
          "{}: {} groups do not divide both {} and {} channels", layer, groups, inputs, outputs);
  const Shape shape = {outputs, inputs / groups, kernel.height, kernel.width};
  return detail::channels_last(uniform(shape, shape.numel() / outputs));
}

}  // namespace

Linear::Linear(std::int64_t inputs, std::int64_t outputs, const LinearOptions& options)
    : weight(add_parameter("weight", initial_matrix(inputs, outputs))),
      bias(options.bias ? add_parameter("bias", uniform({outputs}, inputs)) : Tensor()) {
  tree()->is_linear = true;
}

Linear::Linear(const Tensor& weight, const Tensor& bias)
    : weight(add_parameter("weight", weight)), bias(bias.defined() ? add_parameter("bias", bias) : Tensor()) {
  tree()->is_linear = true;
}

Tensor Linear::forward(const Tensor& x) const {
  const Scope scope(*this);
  const detail::ModuleTree& own = *tree();
  Tensor y = linear(x, own.may_round_weight && !weight.requires_grad() ? held_once(weight, x) : weight, bias);
  if (!own.adapter) return y;
  return y + linear(own.adapter->scale * linear(x, own.adapter->a), own.adapter->b);
}

Conv2d::Conv2d(std::int64_t inputs, std::int64_t outputs, Size2d kernel, const Conv2dOptions& options)
    : weight(add_parameter("weight", initial_filter("Conv2d", inputs, outputs, kernel, options.groups))),
      bias(options.bias ? add_parameter("bias", uniform({outputs}, weight.numel() / outputs)) : Tensor()),
      options_(options) {}

Tensor Conv2d::forward(const Tensor& x) const {
  const Scope scope(*this);
  return conv2d(x, weight, {bias, options_.stride, options_.padding, options_.dilation, options_.groups});
}

Conv1d::Conv1d(std::int64_t inputs, std::int64_t outputs, std::int64_t kernel, const Conv1dOptions& options)
    : weight(
          add_parameter("weight", squeeze(initial_filter("Conv1d", inputs, outputs, {1, kernel}, options.groups), 2))),
      bias(options.bias ? add_parameter("bias", uniform({outputs}, weight.numel() / outputs)) : Tensor()),
      options_(options) {}

Tensor Conv1d::forward(const Tensor& x) const {
  const Scope scope(*this);
  return conv1d(x, weight, {bias, options_.stride, options_.padding, options_.dilation, options_.groups});
}

// Its weight is that of the convolution that goes the other way.
ConvTranspose2d::ConvTranspose2d(std::int64_t inputs, std::int64_t outputs, Size2d kernel,
                                 const ConvTranspose2dOptions& options)
    : weight(add_parameter("weight", initial_filter("ConvTranspose2d", outputs, inputs, kernel, options.groups))),
      bias(options.bias ? add_parameter("bias", uniform({outputs}, weight.numel() / inputs)) : Tensor()),
      options_(options) {}

Tensor ConvTranspose2d::forward(const Tensor& x) const {
  const Scope scope(*this);
  return conv_transpose2d(
      x, weight,
      {bias, options_.stride, options_.padding, options_.output_padding, options_.dilation, options_.groups});
}

template <int Dimensions>
BatchNorm<Dimensions>::BatchNorm(std::int64_t channels, const BatchNormOptions& options)
    : weight(this->add_parameter("weight", ones({channels}))),
      bias(this->add_parameter("bias", zeros({channels}))),
      running_mean(this->add_buffer("running_mean", zeros({channels}))),
      running_var(this->add_buffer("running_var", ones({channels}))),
      num_batches_tracked(this->add_buffer("num_batches_tracked", zeros({}, {.dtype = int64}))),
      options_(options) {
  this->stay_wide();
}

template <int Dimensions>
Tensor BatchNorm<Dimensions>::forward(const Tensor& x, const BatchNormTail& tail) const {
  const typename BatchNorm::Scope scope(*this);
  require(Dimensions == 2 ? x.dim() == 4 : x.dim() == 2 || x.dim() == 3, "BatchNorm{}d: needs an input {}, got {}",
          Dimensions, Dimensions == 2 ? "(N, C, H, W)" : "(N, C) or (N, C, L)", x.shape());
  return detail::fused_batch_norm(x,
                                  {weight, bias, running_mean, running_var, num_batches_tracked,
                                   !this->is_frozen() && this->is_training(), options_.momentum, options_.eps},
                                  tail);
}

template class BatchNorm<1>;
template class BatchNorm<2>;

LayerNorm::LayerNorm(std::int64_t width, const LayerNormOptions& options)
    : weight(add_parameter("weight", ones({width}))),
      bias(options.bias ? add_parameter("bias", zeros({width})) : Tensor()),
      eps_(options.eps) {}

Tensor LayerNorm::forward(const Tensor& x) const {
  const Scope scope(*this);
  return layer_norm(x, weight.shape(), {weight, bias, eps_});
}

GroupNorm::GroupNorm(std::int64_t groups, std::int64_t channels, const LayerNormOptions& options)
    : weight(add_parameter("weight", ones({channels}))),
      bias(options.bias ? add_parameter("bias", zeros({channels})) : Tensor()),
      groups_(groups),
      eps_(options.eps) {
  require(groups > 0 && channels % groups == 0, "GroupNorm: {} groups do not divide {} channels", groups, channels);
}

Tensor GroupNorm::forward(const Tensor& x) const {
  const Scope scope(*this);
  return group_norm(x, groups_, {weight, bias, eps_});
}

RMSNorm::RMSNorm(std::int64_t width, const RmsNormOptions& options)
    : weight(add_parameter("weight", ones({width}))), options_(options) {}

Tensor RMSNorm::forward(const Tensor& x) const {
  const Scope scope(*this);
  return rms_norm(x, weight.shape(), {weight, options_.eps, options_.feeds_matmul});
}

Embedding::Embedding(std::int64_t count, std::int64_t width) : Embedding(randn({count, width})) {}
Embedding::Embedding(const Tensor& weight) : weight(add_parameter("weight", weight)) {}

Tensor Embedding::forward(const Tensor& ids) const {
  const Scope scope(*this);
  return embedding(ids, weight);
}

Dropout::Dropout(double p) : p_(p) {
  require(p >= 0 && p <= 1, "Dropout: the probability must be from 0 to 1, got {}", p);
}

Tensor Dropout::forward(const Tensor& x) const {
  const Scope scope(*this);
  return dropout(x, p_, is_training());
}

}  // namespace halfstep::nn
