// ResNet18 (He et al., arXiv 1512.03385), with torchvision's names and initial values.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "halfstep/nn/layers.h"

namespace halfstep::nn {

struct ResNet18Options {
  std::int64_t classes = 1000;
  /// One 3x3 convolution with no pooling, for small images, in place of the 7x7 one and max pooling.
  bool small_stem = false;
  /// Checkpoints the stem and each block's residual branch: less memory, for a second forward pass.
  bool recompute = false;
};

class ResNet18 : public Layer<ResNet18> {
 public:
  explicit ResNet18(const ResNet18Options& options = {});
  ~ResNet18() override;

  /// images: (N, 3, H, W). It returns logits: (N, classes).
  Tensor forward(const Tensor& images) const;

 private:
  class Downsample;
  class Block;
  class Stage;

  Tensor stem(const Tensor& images) const;

  ResNet18Options options_;
  Conv2d conv1_;
  BatchNorm2d bn1_;
  std::vector<std::unique_ptr<Stage>> stages_;
  Linear fc_;
};

}  // namespace halfstep::nn
