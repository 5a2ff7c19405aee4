#include "halfstep/apps/data/image_set.h"

#include <algorithm>
#include <cmath>
#include <future>

#include "halfstep/autograd/ops/factories.h"
#include "halfstep/core/layout.h"

namespace halfstep::data {

std::int64_t natural_side(const ImageSource& source) {
  const std::int64_t count = std::ssize(source.labels);
  const std::int64_t looked_at = std::min<std::int64_t>(count, 15);
  std::vector<std::int64_t> sides;
  for (std::int64_t i = 0; i < looked_at; ++i) {
    const Image image = source.read(i * count / looked_at);
    sides.push_back(std::min(image.height, image.width));
  }
  std::ranges::sort(sides);
  return std::min<std::int64_t>(sides[sides.size() / 2], 224);
}

ImageSet::ImageSet(const ImageSource& source, std::int64_t side)
    : side_(side), pixels_(detail::empty({std::ssize(source.labels), side, side, 3}, uint8, Device::cpu())) {
  const int threads = num_threads();
  std::vector<std::future<void>> workers;
  workers.reserve(threads);
  for (int t = 0; t < threads; ++t) {
    workers.push_back(std::async(std::launch::async, [&, t] {
      for (std::int64_t i = t; i < size(); i += threads) {
        std::ranges::copy(resize_square(source.read(i), side).pixels, image(i));
      }
    }));
  }
  for (std::future<void>& worker : workers) worker.get();
}

std::uint8_t* ImageSet::image(std::int64_t index) const {
  return static_cast<std::uint8_t*>(pixels_.data()) + index * side_ * side_ * 3;
}

Normalisation ImageSet::measure(std::span<const std::int64_t> indices) const {
  std::array<std::int64_t, 3> sums{};
  std::array<std::int64_t, 3> squares{};
  for (const std::int64_t index : indices) {
    const std::uint8_t* pixel = image(index);
    for (std::int64_t i = 0; i < side_ * side_ * 3; ++i) {
      sums[i % 3] += pixel[i];
      squares[i % 3] += std::int64_t{pixel[i]} * pixel[i];
    }
  }
  const auto count = static_cast<double>(std::ssize(indices) * side_ * side_);
  Normalisation result;
  for (std::size_t c = 0; c < 3; ++c) {
    const double mean = static_cast<double>(sums[c]) / count;
    result.mean[c] = mean / 255;
    // The floor keeps a channel that never varies from being divided by zero.
    result.std[c] = std::sqrt(std::max(static_cast<double>(squares[c]) / count - mean * mean, 1.0)) / 255;
  }
  return result;
}

Tensor ImageSet::batch(std::span<const std::int64_t> indices, const Normalisation& normalisation,
                       const Augmentation& augmentation) const {
  std::array<std::array<float, 256>, 3> values{};
  for (std::size_t c = 0; c < 3; ++c) {
    for (int level = 0; level < 256; ++level) {
      values[c][level] = static_cast<float>((level / 255.0 - normalisation.mean[c]) / normalisation.std[c]);
    }
  }
  const Shape shape = {std::ssize(indices), 3, side_, side_};
  Tensor batch = detail::empty(shape, float32, Device::cpu(), detail::channels_last_strides(shape));
  auto* out = static_cast<float*>(batch.data());
  const auto draw = [](std::int64_t low, std::int64_t high) {
    return low == high ? low : static_cast<std::int64_t>(randint(low, high + 1, {}).item());
  };
  const auto inside = [&](std::int64_t position) { return std::clamp<std::int64_t>(position, 0, side_ - 1); };

  for (const std::int64_t index : indices) {
    const std::int64_t down = draw(-augmentation.shift, augmentation.shift);
    const std::int64_t right = draw(-augmentation.shift, augmentation.shift);
    const bool mirrored = draw(0, augmentation.flip ? 1 : 0) == 1;
    for (std::int64_t y = 0; y < side_; ++y) {
      const std::uint8_t* row = image(index) + inside(y + down) * side_ * 3;
      for (std::int64_t x = 0; x < side_; ++x) {
        const std::uint8_t* pixel = row + inside((mirrored ? side_ - 1 - x : x) + right) * 3;
        for (std::size_t c = 0; c < 3; ++c) *out++ = values[c][pixel[c]];
      }
    }
  }
  return batch;
}

}  // namespace halfstep::data
