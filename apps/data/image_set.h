// Images in memory, at the size that a model takes, and the batches made from them.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "halfstep/apps/data/image_source.h"
#include "halfstep/core/tensor.h"

namespace halfstep::data {

/// Of each channel's values, on a scale from 0 to 1. The defaults are ImageNet's.
struct Normalisation {
  std::array<double, 3> mean = {0.485, 0.456, 0.406};
  std::array<double, 3> std = {0.229, 0.224, 0.225};
};

struct Augmentation {
  /// Moves each image by up to this many pixels each way, and repeats its edge into the gap.
  std::int64_t shift = 0;
  /// Mirrors half of the images.
  bool flip = false;
};

/// The shorter side that the source's images typically have, up to 224.
std::int64_t natural_side(const ImageSource& source);

class ImageSet {
 public:
  /// Reads and resizes every image, on all threads.
  ImageSet(const ImageSource& source, std::int64_t side);

  std::int64_t size() const { return pixels_.size(0); }
  Normalisation measure(std::span<const std::int64_t> indices) const;

  /// FP32, (N, 3, side, side), on the CPU. Augmentation draws from the thread's generator.
  Tensor batch(std::span<const std::int64_t> indices, const Normalisation& normalisation,
               const Augmentation& augmentation = {}) const;

 private:
  std::uint8_t* image(std::int64_t index) const;

  std::int64_t side_;
  Tensor pixels_;  ///< uint8, (count, side, side, 3)
};

}  // namespace halfstep::data
