#include <algorithm>
#include <cmath>

#include "halfstep/apps/data/image.h"

namespace halfstep::data {
namespace {

/// The source pixels that make one new pixel, along one axis.
struct Taps {
  std::int64_t first;
  std::vector<float> weights;
};

/// A triangle filter over the central `span` of `size` pixels. When shrinking it widens, so that every pixel counts.
std::vector<Taps> plan_axis(std::int64_t size, std::int64_t span, std::int64_t side) {
  const double step = static_cast<double>(span) / static_cast<double>(side);
  const double radius = std::max(step, 1.0);
  const std::int64_t margin = (size - span) / 2;
  std::vector<Taps> plan;
  for (std::int64_t i = 0; i < side; ++i) {
    const double centre = static_cast<double>(margin) + (static_cast<double>(i) + 0.5) * step;
    Taps taps{std::max<std::int64_t>(0, std::llround(centre - radius)), {}};
    float total = 0;
    for (std::int64_t at = taps.first; at < std::min<std::int64_t>(size, std::llround(centre + radius)); ++at) {
      const double distance = std::abs(static_cast<double>(at) + 0.5 - centre) / radius;
      total += taps.weights.emplace_back(static_cast<float>(std::max(0.0, 1 - distance)));
    }
    for (float& weight : taps.weights) weight /= total;
    plan.push_back(std::move(taps));
  }
  return plan;
}

}  // namespace

Image resize_square(const Image& image, std::int64_t side) {
  if (image.height == side && image.width == side) return image;
  const std::int64_t span = std::min(image.height, image.width);
  const std::vector<Taps> columns = plan_axis(image.width, span, side);
  Image result{side, side};
  std::vector<float> line(3 * image.width);
  for (const Taps& row : plan_axis(image.height, span, side)) {
    std::ranges::fill(line, 0);
    for (std::size_t k = 0; k < row.weights.size(); ++k) {
      const std::uint8_t* source = &image.pixels[(row.first + k) * line.size()];
      for (std::size_t i = 0; i < line.size(); ++i) line[i] += row.weights[k] * static_cast<float>(source[i]);
    }
    for (const Taps& column : columns) {
      for (int c = 0; c < 3; ++c) {
        float value = 0;
        for (std::size_t k = 0; k < column.weights.size(); ++k) {
          value += column.weights[k] * line[3 * (column.first + k) + c];
        }
        result.pixels.push_back(static_cast<std::uint8_t>(std::lround(value)));
      }
    }
  }
  return result;
}

}  // namespace halfstep::data
