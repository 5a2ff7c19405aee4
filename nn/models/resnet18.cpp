#include "halfstep/nn/models/resnet18.h"

#include <optional>
#include <string>

#include "halfstep/autograd/checkpoint.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/nn/init.h"

namespace halfstep::nn {
namespace {

/// It keeps the image's size, but for the stride. The batch norm that follows makes a bias useless.
Conv2d convolution(std::int64_t inputs, std::int64_t outputs, std::int64_t kernel, std::int64_t stride) {
  return {inputs, outputs, kernel, {.stride = stride, .padding = kernel / 2, .bias = false}};
}

}  // namespace

class ResNet18::Downsample : public Layer<Downsample> {
 public:
  Downsample(std::int64_t inputs, std::int64_t outputs) : conv_(convolution(inputs, outputs, 1, 2)), norm_(outputs) {
    add("0", conv_);
    add("1", norm_);
  }

  Tensor forward(const Tensor& x) const { return norm_(conv_(x)); }

 private:
  Conv2d conv_;
  BatchNorm2d norm_;
};

/// A block that widens the channels also halves the image.
class ResNet18::Block : public Layer<Block> {
 public:
  Block(std::int64_t inputs, std::int64_t outputs)
      : conv1_(convolution(inputs, outputs, 3, inputs == outputs ? 1 : 2)),
        bn1_(outputs),
        conv2_(convolution(outputs, outputs, 3, 1)),
        bn2_(outputs) {
    add("conv1", conv1_);
    add("bn1", bn1_);
    add("conv2", conv2_);
    add("bn2", bn2_);
    if (inputs != outputs) add("downsample", downsample_.emplace(inputs, outputs));
  }

  Tensor forward(const Tensor& x) const {
    const Tensor y = bn1_(conv1_(x), BatchNormTail{.relu = true});
    const Tensor shortcut = downsample_ ? (*downsample_)(x) : x;
    return bn2_(conv2_(y), BatchNormTail{.residual = shortcut, .relu = true});
  }

 private:
  Conv2d conv1_;
  BatchNorm2d bn1_;
  Conv2d conv2_;
  BatchNorm2d bn2_;
  std::optional<Downsample> downsample_;
};

class ResNet18::Stage : public Layer<Stage> {
 public:
  Stage(std::int64_t inputs, std::int64_t outputs) : first_(inputs, outputs), second_(outputs, outputs) {
    add("0", first_);
    add("1", second_);
  }

  Tensor forward(const Tensor& x, bool recompute) const {
    return recompute ? checkpoint(second_, checkpoint(first_, x)) : second_(first_(x));
  }

 private:
  Block first_;
  Block second_;
};

ResNet18::ResNet18(const ResNet18Options& options)
    : options_(options),
      conv1_(options.small_stem ? convolution(3, 64, 3, 1) : convolution(3, 64, 7, 2)),
      bn1_(64),
      fc_(512, options.classes) {
  place_own_checkpoints();
  recompute(options.recompute);
  add("conv1", conv1_);
  add("bn1", bn1_);
  std::int64_t inputs = 64;
  for (const std::int64_t outputs : {64, 128, 256, 512}) {
    stages_.push_back(std::make_unique<Stage>(std::exchange(inputs, outputs), outputs));
    add("layer" + std::to_string(stages_.size()), *stages_.back());
  }
  add("fc", fc_);

  // He's initialisation by fan-out, which keeps the gradient's variance from layer to layer.
  for (const Tensor& weight : parameters()) {
    if (weight.dim() == 4) init::kaiming_normal(weight, {.fan_out = true});
  }
}

ResNet18::~ResNet18() = default;

// The paper pools after the stem's ReLU. The two commute, and this way round the ReLU has a quarter of the pixels.
Tensor ResNet18::stem(const Tensor& images) const {
  const Tensor x = bn1_(conv1_(images), BatchNormTail{.relu = options_.small_stem});
  return options_.small_stem ? x : relu(max_pool2d(x, 3, {.stride = 2, .padding = 1}));
}

Tensor ResNet18::forward(const Tensor& images) const {
  const Scope scope(*this);
  Tensor x = recomputes() ? checkpoint(&ResNet18::stem, this, images) : stem(images);
  for (const auto& stage : stages_) x = (*stage)(x, recomputes());
  return fc_(mean(x, {2, 3}));
}

}  // namespace halfstep::nn
