// The usual initial values. Each overwrites a parameter, which keeps its identity. A weight (K, C, ...) has a fan-in of
// C and a fan-out of K, each times the size of the rest.
#pragma once

#include <numbers>

#include "halfstep/core/tensor.h"

namespace halfstep::nn::init {

void constant(const Tensor& parameter, double value);
void uniform(const Tensor& parameter, double low = 0, double high = 1);
void normal(const Tensor& parameter, double mean = 0, double std = 1);

// A variance of gain^2 2 / (fan-in + fan-out) (Glorot and Bengio, 2010).
void xavier_uniform(const Tensor& weight, double gain = 1);
void xavier_normal(const Tensor& weight, double gain = 1);

struct KaimingOptions {
  /// The default suits ReLU.
  double gain = std::numbers::sqrt2;
  /// Keeps the size of the gradients, and not that of the activations.
  bool fan_out = false;
};

// A variance of gain^2 / fan-in (He et al., 2015).
void kaiming_uniform(const Tensor& weight, const KaimingOptions& options = {});
void kaiming_normal(const Tensor& weight, const KaimingOptions& options = {});

}  // namespace halfstep::nn::init
