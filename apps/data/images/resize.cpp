// Published weights were trained and scored on Pillow's pixels, and some change their answer over a difference of one
// level. So this rounds where Pillow does: weights to 22 bits, and pixels to 8 after the rows and after the columns.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "halfstep/apps/data/images/image.h"

namespace halfstep::data {
namespace {

constexpr int weight_bits = 22;
constexpr int half_level = 1 << (weight_bits - 1);

/// The source pixels that make one new pixel, along one axis.
struct Taps {
  std::int64_t first;
  std::vector<int> weights = {};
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
  const std::int64_t margin = std::max<std::int64_t>(new_size - 2 * side, 0) / 4 * 2;
  const double step = static_cast<double>(size) / static_cast<double>(new_size);
  const double stretch = std::max(step, 1.0);
  const double radius = stretch * (filter == Filter::bicubic ? 2 : 1);
  std::vector<Taps> plan;
  std::vector<double> exact;
  for (std::int64_t i = margin; i < new_size - margin; ++i) {
    const double centre = (static_cast<double>(i) + 0.5) * step;
    Taps& taps = plan.emplace_back(Taps{std::max<std::int64_t>(0, std::llround(centre - radius))});
    exact.clear();
    for (std::int64_t at = taps.first; at < std::min<std::int64_t>(size, std::llround(centre + radius)); ++at) {
      exact.push_back(filter_weight(filter, std::abs(static_cast<double>(at) + 0.5 - centre) / stretch));
    }
    const double total = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact) {
      taps.weights.push_back(static_cast<int>(std::lround(weight / total * (1 << weight_bits))));
    }
  }
  return plan;
}

std::uint8_t level_of(int sum) { return static_cast<std::uint8_t>(std::clamp(sum >> weight_bits, 0, 255)); }

Image resize_width(const Image& image, const std::vector<Taps>& columns) {
  Image result{image.height, std::ssize(columns), std::vector<std::uint8_t>(3 * image.height * columns.size())};
  std::uint8_t* out = result.pixels.data();
  for (std::int64_t y = 0; y < image.height; ++y) {
    for (const Taps& column : columns) {
      int red = half_level;
      int green = half_level;
      int blue = half_level;
      const std::uint8_t* pixel = &image.pixels[3 * (y * image.width + column.first)];
      for (const int weight : column.weights) {
        red += weight * *pixel++;
        green += weight * *pixel++;
        blue += weight * *pixel++;
      }
      for (const int sum : {red, green, blue}) *out++ = level_of(sum);
    }
  }
  return result;
}

Image resize_height(const Image& image, const std::vector<Taps>& rows) {
  const std::int64_t length = 3 * image.width;
  Image result{std::ssize(rows), image.width, std::vector<std::uint8_t>(rows.size() * length)};
  std::vector<int> line(length);
  for (std::int64_t y = 0; y < result.height; ++y) {
    std::ranges::fill(line, half_level);
    const std::uint8_t* source = &image.pixels[rows[y].first * length];
    int* sums = line.data();
    for (const int weight : rows[y].weights) {
#pragma omp simd
      for (std::int64_t i = 0; i < length; ++i) sums[i] += weight * source[i];
      source += length;
    }
    std::ranges::transform(line, &result.pixels[y * length], level_of);
  }
  return result;
}

}  // namespace

Image resize(const Image& image, std::int64_t side, Filter filter) {
  const std::int64_t shorter = std::min(image.height, image.width);
  if (shorter == side && std::max(image.height, image.width) <= 2 * side) return image;
  const std::vector<Taps> rows = plan_axis(image.height, shorter, side, filter);
  const std::vector<Taps> columns = plan_axis(image.width, shorter, side, filter);
  if (image.height < 8 * shorter) return resize_height(resize_width(image, columns), rows);
  return resize_width(resize_height(image, rows), columns);  // Most of a tall strip is cut, so that comes first.
}

}  // namespace halfstep::data
