#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/apps/cli/commands.h"
#include "halfstep/apps/data/images/image_set.h"
#include "halfstep/nn/models/resnet18.h"

namespace halfstep::app {

/// A ResNet18 with what it takes to use it: its classes, and how its images are prepared.
struct Classifier {
  /// From a folder, a file of weights or a Hugging Face model id. The tensors have torchvision's names.
  static Classifier load(const std::string& weights, bool recompute);

  /// From random weights.
  static Classifier create(std::vector<std::string> classes, std::int64_t image_size, bool recompute);

  /// A new model, with this last layer and the other weights as they were.
  void set_head(const Tensor& weight, const Tensor& bias);

  /// As timm does, it takes 1,000 classes with no names for ImageNet's.
  bool is_imagenet() const { return !has_names && options.classes == 1000 && !options.small_stem; }

  /// Each one's number in this model, or -1.
  std::vector<std::int64_t> find_classes(const std::vector<std::string>& names) const;
  /// The source's labels as this model numbers them. It throws for a class that the model lacks.
  std::vector<std::int64_t> labels_of(const data::ImageSource& source) const;

  data::Framing framing(std::int64_t side) const { return {side, crop, filter}; }
  Json config() const;

  nn::ResNet18Options options;
  std::unique_ptr<nn::ResNet18> model = std::make_unique<nn::ResNet18>(options);
  std::vector<std::string> classes = {};
  /// A bare weights file has no names, so its classes are numbers. Folders go by their own numbers, or else in sorted
  /// order.
  bool has_names = true;
  /// A bare weights file does not say.
  std::optional<std::int64_t> image_size = {};
  double crop = 1;
  data::Filter filter = data::Filter::bilinear;
  data::Normalisation normalisation = {};
  std::vector<std::string> promoted = {};
};

/// The source's class names, which are numbers if it has no others.
std::vector<std::string> classes_of(const data::ImageSource& source);

}  // namespace halfstep::app
