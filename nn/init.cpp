#include "halfstep/nn/init.h"

#include <cmath>

#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/core/check.h"

namespace halfstep::nn::init {
namespace {

TensorOptions wide_like(const Tensor& parameter) { return {detail::widened(parameter.dtype()), parameter.device()}; }

void overwrite(const Tensor& parameter, const Tensor& values) {
  require(assign(parameter, values), "init: the values are not finite in {}. Check the arguments.", parameter.dtype());
}

/// The fan-out for dimension 0, and the fan-in for 1.
double fan(const Tensor& weight, std::int64_t dim) {
  require(weight.dim() >= 2 && weight.numel() > 0, "init: needs a matrix or a convolution's weight, got shape {}",
          weight.shape());
  return static_cast<double>(weight.numel()) / static_cast<double>(weight.size(1 - dim));
}

double xavier_std(const Tensor& weight, double gain) { return gain * std::sqrt(2 / (fan(weight, 0) + fan(weight, 1))); }

double kaiming_std(const Tensor& weight, const KaimingOptions& options) {
  return options.gain / std::sqrt(fan(weight, options.fan_out ? 0 : 1));
}

void uniform_with_std(const Tensor& weight, double std) {
  uniform(weight, -std::numbers::sqrt3 * std, std::numbers::sqrt3 * std);
}

}  // namespace

void constant(const Tensor& parameter, double value) { overwrite(parameter, full({}, value, wide_like(parameter))); }

void uniform(const Tensor& parameter, double low, double high) {
  overwrite(parameter, rand(parameter.shape(), wide_like(parameter)) * (high - low) + low);
}

void normal(const Tensor& parameter, double mean, double std) {
  overwrite(parameter, randn(parameter.shape(), wide_like(parameter)) * std + mean);
}

void xavier_uniform(const Tensor& weight, double gain) { uniform_with_std(weight, xavier_std(weight, gain)); }
void xavier_normal(const Tensor& weight, double gain) { normal(weight, 0, xavier_std(weight, gain)); }

void kaiming_uniform(const Tensor& weight, const KaimingOptions& options) {
  uniform_with_std(weight, kaiming_std(weight, options));
}

void kaiming_normal(const Tensor& weight, const KaimingOptions& options) {
  normal(weight, 0, kaiming_std(weight, options));
}

}  // namespace halfstep::nn::init
