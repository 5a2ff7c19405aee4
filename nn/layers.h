// Layers with PyTorch's names, shapes and initial values. To change a weight, `assign` to it.
#pragma once

#include <cstdint>

#include "halfstep/autograd/ops/fused/norms.h"
#include "halfstep/autograd/ops/nn/conv_pool.h"
#include "halfstep/nn/module.h"

namespace halfstep::nn {

struct LinearOptions {
  bool bias = true;
};

class Linear : public Layer<Linear> {
 public:
  using Options = LinearOptions;

  Linear(std::int64_t inputs, std::int64_t outputs, const LinearOptions& options = {});
  /// With these very tensors as its parameters. Another layer's weight ties the two.
  explicit Linear(const Tensor& weight, const Tensor& bias = {});

  Tensor forward(const Tensor& x) const;

  const Tensor weight;  ///< (outputs, inputs)
  const Tensor bias;
};

struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;
};

class Conv2d : public Layer<Conv2d> {
 public:
  using Options = Conv2dOptions;

  Conv2d(std::int64_t inputs, std::int64_t outputs, Size2d kernel, const Conv2dOptions& options = {});
  Tensor forward(const Tensor& x) const;

  const Tensor weight;  ///< (outputs, inputs / groups, R, S)
  const Tensor bias;

 private:
  Conv2dOptions options_;
};

struct Conv1dOptions {
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;
};

class Conv1d : public Layer<Conv1d> {
 public:
  using Options = Conv1dOptions;

  Conv1d(std::int64_t inputs, std::int64_t outputs, std::int64_t kernel, const Conv1dOptions& options = {});
  Tensor forward(const Tensor& x) const;

  const Tensor weight;  ///< (outputs, inputs / groups, S)
  const Tensor bias;

 private:
  Conv1dOptions options_;
};

struct ConvTranspose2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d output_padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;
};

class ConvTranspose2d : public Layer<ConvTranspose2d> {
 public:
  using Options = ConvTranspose2dOptions;

  ConvTranspose2d(std::int64_t inputs, std::int64_t outputs, Size2d kernel, const ConvTranspose2dOptions& options = {});
  Tensor forward(const Tensor& x) const;

  const Tensor weight;  ///< (inputs, outputs / groups, R, S)
  const Tensor bias;

 private:
  ConvTranspose2dOptions options_;
};

struct BatchNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
};

/// BatchNorm1d takes (N, C) or (N, C, L), and BatchNorm2d (N, C, H, W).
template <int Dimensions>
class BatchNorm : public Layer<BatchNorm<Dimensions>> {
 public:
  using Options = BatchNormOptions;

  explicit BatchNorm(std::int64_t channels, const BatchNormOptions& options = {});
  Tensor forward(const Tensor& x, const BatchNormTail& tail = {}) const;

  const Tensor weight;
  const Tensor bias;
  const Tensor running_mean;
  const Tensor running_var;
  const Tensor num_batches_tracked;

 private:
  BatchNormOptions options_;
};

using BatchNorm1d = BatchNorm<1>;
using BatchNorm2d = BatchNorm<2>;

struct LayerNormOptions {
  double eps = 1e-5;
  bool bias = true;
};

/// Over the last dimension.
class LayerNorm : public Layer<LayerNorm> {
 public:
  using Options = LayerNormOptions;

  explicit LayerNorm(std::int64_t width, const LayerNormOptions& options = {});
  Tensor forward(const Tensor& x) const;

  const Tensor weight;
  const Tensor bias;

 private:
  double eps_;
};

class GroupNorm : public Layer<GroupNorm> {
 public:
  using Options = LayerNormOptions;

  GroupNorm(std::int64_t groups, std::int64_t channels, const LayerNormOptions& options = {});
  Tensor forward(const Tensor& x) const;

  const Tensor weight;
  const Tensor bias;

 private:
  std::int64_t groups_;
  double eps_;
};

struct RmsNormOptions {
  double eps = 1e-6;
  /// As for `rms_norm`.
  bool feeds_matmul = false;
};

class RMSNorm : public Layer<RMSNorm> {
 public:
  using Options = RmsNormOptions;

  explicit RMSNorm(std::int64_t width, const RmsNormOptions& options = {});
  Tensor forward(const Tensor& x) const;

  const Tensor weight;

 private:
  RmsNormOptions options_;
};

class Embedding : public Layer<Embedding> {
 public:
  Embedding(std::int64_t count, std::int64_t width);
  /// With this very tensor as its parameter.
  explicit Embedding(const Tensor& weight);

  Tensor forward(const Tensor& ids) const;

  const Tensor weight;  ///< (count, width)
};

class Dropout : public Layer<Dropout> {
 public:
  explicit Dropout(double p = 0.5);
  Tensor forward(const Tensor& x) const;

 private:
  double p_;
};

}  // namespace halfstep::nn
