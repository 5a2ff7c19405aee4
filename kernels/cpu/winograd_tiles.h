// Takes tiles of images and filters to the 36 values that Winograd's way multiplies, and back.
#pragma once

#include <optional>

#include "halfstep/kernels/cpu/lanes.h"

namespace halfstep::kernels::cpu::winograd {

inline constexpr std::int64_t products = 36;
inline constexpr std::int64_t lanes = pixel_lanes;

/// out = M in, down one row or column of a tile.
template <const auto& M>
void apply_once(float* out, std::int64_t out_stride, const float* in, std::int64_t in_stride) {
  HALFSTEP_INDEPENDENT
#pragma GCC unroll 1
  for (std::int64_t c = 0; c < lanes; ++c) {
    float values[M.columns];
#pragma GCC unroll 6
    for (int j = 0; j < M.columns; ++j) values[j] = in[j * in_stride + c];
#pragma GCC unroll 6
    for (int i = 0; i < M.rows; ++i) {
      float sum = -0.0F;  // Adding this to anything changes nothing, so the compiler drops it.
#pragma GCC unroll 6
      for (int j = 0; j < M.columns; ++j) sum += M.at[i][j] != 0 ? M.at[i][j] * values[j] : -0.0F;
      out[i * out_stride + c] = sum;
    }
  }
}

/// out = M in M'. Each is a square of pixels by rows, with a stride between pixels.
template <const auto& M>
void transform(float* out, std::int64_t out_stride, const float* in, std::int64_t in_stride) {
  alignas(64) float half[M.rows][M.columns][lanes];
  for (int j = 0; j < M.columns; ++j) {
    apply_once<M>(half[0][j], M.columns * lanes, in + j * in_stride, M.columns * in_stride);
  }
  for (int i = 0; i < M.rows; ++i) apply_once<M>(out + i * M.rows * out_stride, out_stride, half[i][0], lanes);
}

struct Range {
  std::int64_t first;
  std::int64_t count;

  /// Piece `index` of those of `size` that it is cut into.
  Range piece(std::int64_t index, std::int64_t size) const {
    return {first + index * size, std::min(size, count - index * size)};
  }
};

/// Channels-last images, or filters, seen as overlapping or adjoining tiles.
struct Tiled {
  Line data;
  std::int64_t height;
  std::int64_t width;
  std::int64_t channels;
  /// How far a tile reaches above and to the left of its 4x4 cell.
  std::int64_t margin = 0;
  bool upside_down = false;

  /// From a pixel to the same one in the next row of tiles, or in the next image.
  std::int64_t ahead() const { return std::min<std::int64_t>(height, 4) * width * channels; }

  /// Calls `visitor(i, j, line)` for each pixel of a tile, with no line if it lies outside its image.
  template <class Visitor>
  void for_each_pixel(std::int64_t tile, int side, std::int64_t channel, const Visitor& visitor) const {
    const std::int64_t across = ceil_div(width, 4);
    const std::int64_t down = ceil_div(height, 4);
    const std::int64_t top = tile / across % down * 4 - margin;
    const std::int64_t left = tile % across * 4 - margin;
    const Line image = data.from(tile / (across * down) * height * width * channels + channel);
#pragma GCC unroll 1
    for (std::int64_t h = top; h < top + side; ++h) {
#pragma GCC unroll 1
      for (std::int64_t w = left; w < left + side; ++w) {
        const bool is_inside = h >= 0 && h < height && w >= 0 && w < width;
        const std::int64_t pixel = upside_down ? height * width - 1 - (h * width + w) : h * width + w;
        visitor(h - top, w - left, is_inside ? std::optional(image.from(pixel * channels)) : std::nullopt);
      }
    }
  }
};

/// For each block of `lanes` channels and each product, a matrix with a row for each tile.
class Spectrum {
 public:
  /// An odd number of rows, since 36 matrices a power of two apart would fight over the same places in the cache.
  Spectrum(std::int64_t tiles, std::int64_t channels)
      : plane_((tiles | 1) * lanes), values_(ceil_div(channels, lanes) * products * plane_) {}

  float* matrix(std::int64_t block, std::int64_t product) const {
    return values_.data() + (block * products + product) * plane_;
  }

  /// Transforms `tiles` into the rows from `row` on. Lanes beyond the channels are zero.
  template <const auto& M>
  void fill(const Tiled& source, Range tiles, Range channels, std::int64_t row = 0) const {
    for_each_square(tiles, channels, row, [=, plane = plane_](auto set, float* square, std::int64_t tile, Range block) {
      alignas(64) float pixels[M.columns][M.columns][lanes];
      source.for_each_pixel(tile, M.columns, block.first, [&](auto i, auto j, const std::optional<Line>& line) {
        if (!line) return convert_lanes<set>(pixels[i][j], zeros);
        line->from(source.ahead()).prefetch(lanes);
        read_lanes<set>(pixels[i][j], *line, block.count);
      });
      transform<M>(square, plane, pixels[0][0], lanes);
    });
  }

  template <const auto& M>
  void write(const Tiled& target, Range tiles, Range channels, bool accumulate) const {
    for_each_square(tiles, channels, 0, [=, plane = plane_](auto set, float* square, std::int64_t tile, Range block) {
      alignas(64) float pixels[M.rows][M.rows][lanes];
      transform<M>(pixels[0][0], lanes, square, plane);
      target.for_each_pixel(tile, M.rows, block.first, [&](auto i, auto j, const std::optional<Line>& line) {
        if (!line) return;
        if (float held[lanes]; accumulate) {
          read_some_lanes(held, *line, block.count);
          for (std::int64_t c = 0; c < lanes; ++c) pixels[i][j][c] += held[c];
        }
        write_lanes<set>(*line, pixels[i][j], block.count);
      });
    });
  }

 private:
  static constexpr float zeros[lanes] = {};

  template <class Body>
  void for_each_square(Range tiles, Range channels, std::int64_t row, const Body& body) const {
    with_isa([=, this](auto set) {
      for (std::int64_t t = 0; t < tiles.count; ++t) {
        for (std::int64_t block = 0; block * lanes < channels.count; ++block) {
          body(set, matrix(block, 0) + (row + t) * lanes, tiles.first + t, channels.piece(block, lanes));
        }
      }
    });
  }

  std::int64_t plane_;
  Workspace<float> values_;
};

}  // namespace halfstep::kernels::cpu::winograd
