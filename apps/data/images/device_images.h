// A small set's pixels, held on a GPU. A batch then costs the host only a few numbers for each image, and is cropped,
// mirrored and normalised there.
#pragma once

#include "halfstep/apps/data/images/image_set.h"

namespace halfstep::data {

class DeviceImages {
 public:
  /// Whether the whole set is cached, and takes no more than a sixteenth of the device's memory.
  static bool fits(const ImageSet& set, Device device);

  /// The set must outlive it.
  DeviceImages(const ImageSet& set, const Normalisation& normalisation, Device device);

  /// On the CPU: int64, (N, 2, side). Where each row of each square starts among the pixels, then each of its columns.
  Tensor places(std::span<const std::int64_t> indices, const std::optional<Augmentation>& augmentation) const;
  /// From `places` on the device, what `ImageSet::batch` would give.
  Tensor batch(const Tensor& places) const;

 private:
  const ImageSet& set_;
  std::vector<std::int64_t> starts_;
  Tensor pixels_;  ///< uint8, (all pixels, 3)
  Tensor factors_;
  Tensor shifts_;
};

}  // namespace halfstep::data
