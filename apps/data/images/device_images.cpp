#include "halfstep/apps/data/images/device_images.h"

#include <algorithm>

#include "halfstep/core/driver.h"
#include "halfstep/halfstep.h"

namespace halfstep::data {

bool DeviceImages::fits(const ImageSet& set, Device device) {
  std::size_t bytes = 0;
  for (const std::int64_t index : set.readable()) {
    if (set.cached(index).pixels.empty()) return false;
    bytes += set.cached(index).pixels.size();
  }
  return bytes <= detail::driver(device).capacity() / 16;
}

DeviceImages::DeviceImages(const ImageSet& set, const Normalisation& normalisation, Device device) : set_(set) {
  std::int64_t total = 0;
  for (std::int64_t index = 0; index <= set.readable().back(); ++index) {
    starts_.push_back(total);
    total += set.cached(index).height * set.cached(index).width;
  }
  const Tensor all = detail::empty({total, 3}, uint8, Device::cpu());
  for (const std::int64_t index : set.readable()) {
    std::ranges::copy(set.cached(index).pixels, static_cast<std::uint8_t*>(all.data()) + 3 * starts_[index]);
  }
  pixels_ = to(all, device);
  const auto on_device = [&](const std::array<double, 3>& values) {
    return tensor({values[0], values[1], values[2]}, {3}, {.device = device});
  };
  factors_ = 1 / (255 * on_device(normalisation.std));
  shifts_ = -on_device(normalisation.mean) / on_device(normalisation.std);
}

Tensor DeviceImages::places(std::span<const std::int64_t> indices,
                            const std::optional<Augmentation>& augmentation) const {
  std::vector<std::int64_t> all;
  for (const std::int64_t index : indices) {
    const ImageSet::Square square = set_.square_of(set_.cached(index), index, augmentation);
    for (const std::int64_t row : square.rows) all.push_back(starts_[index] + row * set_.cached(index).width);
    all.insert(all.end(), square.columns.begin(), square.columns.end());
  }
  return tensor(all, {std::ssize(indices), 2, std::ssize(all) / std::ssize(indices) / 2});
}

Tensor DeviceImages::batch(const Tensor& places) const {
  const amp::Autocast as_written(float32);
  const Tensor chosen = unsqueeze(select(places, 1, 0), 2) + unsqueeze(select(places, 1, 1), 1);
  return permute(embedding(chosen, pixels_) * factors_ + shifts_, {0, 3, 1, 2});
}

}  // namespace halfstep::data
