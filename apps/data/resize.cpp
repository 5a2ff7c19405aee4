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

/// A triangle, or Keys' cubic with a = -1/2.
double filter_weight(Filter filter, double x) {
  if (filter == Filter::bilinear) return std::max(0.0, 1 - x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/// For an axis of `size` pixels, in an image whose shorter side goes from `shorter` to `side`. When shrinking the
/// filter widens, so that every pixel counts.
std::vector<Taps> plan_axis(std::int64_t size, std::int64_t shorter, std::int64_t side, Filter filter) {
  const std::int64_t new_size = size * side / shorter;
  const std::int64_t margin = std::max<std::int64_t>(new_size - 2 * side, 0) / 2;
  const double step = static_cast<double>(size) / static_cast<double>(new_size);
  const double stretch = std::max(step, 1.0);
  const double radius = stretch * (filter == Filter::bicubic ? 2 : 1);
  std::vector<Taps> plan;
  for (std::int64_t i = margin; i < new_size - margin; ++i) {
    const double centre = (static_cast<double>(i) + 0.5) * step;
    Taps taps{std::max<std::int64_t>(0, std::llround(centre - radius)), {}};
    float total = 0;
    for (std::int64_t at = taps.first; at < std::min<std::int64_t>(size, std::llround(centre + radius)); ++at) {
      const double distance = std::abs(static_cast<double>(at) + 0.5 - centre) / stretch;
      total += taps.weights.emplace_back(static_cast<float>(filter_weight(filter, distance)));
    }
    for (float& weight : taps.weights) weight /= total;
    plan.push_back(std::move(taps));
  }
  return plan;
}

}  // namespace

Image resize(const Image& image, std::int64_t side, Filter filter) {
  const std::int64_t shorter = std::min(image.height, image.width);
  if (shorter == side && std::max(image.height, image.width) <= 2 * side) return image;
  const std::vector<Taps> rows = plan_axis(image.height, shorter, side, filter);
  const std::vector<Taps> columns = plan_axis(image.width, shorter, side, filter);
  Image result{std::ssize(rows), std::ssize(columns), std::vector<std::uint8_t>(3 * rows.size() * columns.size())};
  std::uint8_t* out = result.pixels.data();
  const std::int64_t length = 3 * image.width;
  std::vector<float> line(length);
  for (const Taps& row : rows) {
    std::ranges::fill(line, 0);
    for (std::int64_t k = 0; k < std::ssize(row.weights); ++k) {
      const std::uint8_t* source = &image.pixels[(row.first + k) * length];
      const float weight = row.weights[k];
      float* sums = line.data();
#pragma omp simd
      for (std::int64_t i = 0; i < length; ++i) sums[i] += weight * static_cast<float>(source[i]);
    }
    for (const Taps& column : columns) {
      float rgb[3] = {0.5, 0.5, 0.5};  // So that dropping the fraction rounds.
      const float* pixel = &line[3 * column.first];
      for (const float weight : column.weights) {
        for (float& value : rgb) value += weight * *pixel++;
      }
      for (const float value : rgb) *out++ = static_cast<std::uint8_t>(std::clamp(value, 0.0F, 255.0F));
    }
  }
  return result;
}

}  // namespace halfstep::data
