// Takes tiles of images and filters to the values that Winograd's way multiplies, and back.
#pragma once

#include <algorithm>

#include "halfstep/kernels/cpu/simd/lanes.h"

namespace halfstep::kernels::cpu::winograd {

inline constexpr std::int64_t lanes = pixel_lanes;

template <int Count>
void apply_butterflies(float* values) {
#pragma GCC unroll 4
  for (int i = 0; i < 2 * Count; i += 2) {
    const float sum = values[i] + values[i + 1];
    values[i + 1] = values[i] - values[i + 1];
    values[i] = sum;
  }
}

/// out = M in, down one row or column of a tile. They may be the same place.
template <const auto& M>
void apply(float* out, std::int64_t out_stride, const float* in, std::int64_t in_stride) {
  HALFSTEP_INDEPENDENT
#pragma GCC unroll 1
  for (std::int64_t c = 0; c < lanes; ++c) {
    float values[M.columns];
    float sums[M.rows];
#pragma GCC unroll 10
    for (int j = 0; j < M.columns; ++j) values[j] = in[j * in_stride + c];
    apply_butterflies<M.butterflies_before>(values);
#pragma GCC unroll 10
    for (int i = 0; i < M.rows; ++i) {
      sums[i] = -0.0F;  // Adding this to anything changes nothing, so the compiler drops it.
#pragma GCC unroll 10
      for (int j = 0; j < M.columns; ++j) sums[i] += M.at[i][j] != 0 ? M.at[i][j] * values[j] : -0.0F;
    }
    apply_butterflies<M.butterflies_after>(sums);
#pragma GCC unroll 10
    for (int i = 0; i < M.rows; ++i) out[i * out_stride + c] = sums[i];
  }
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
template <int Side>
struct Tiled {
  StridedRun data;
  std::int64_t height;
  std::int64_t width;
  std::int64_t channels;
  /// How far a tile reaches above and to the left of its cell of Side by Side pixels.
  std::int64_t margin = 0;
  bool upside_down = false;

  /// From a pixel to the same one in the next row of tiles, or in the next image.
  std::int64_t ahead() const { return std::min<std::int64_t>(height, Side) * width * channels; }

  /// The part of a tile's row that lies inside its image.
  struct Row {
    std::int64_t begin;
    std::int64_t end;
    StridedRun first;  ///< Where its pixel 0 would be.
    std::int64_t step;

    StridedRun pixel(std::int64_t j) const { return first.from(j * step); }
  };

  /// Calls `visitor(i, row)` for each of a tile's `span` rows.
  template <class Visitor>
  void for_each_row(std::int64_t tile, std::int64_t span, std::int64_t channel, const Visitor& visitor) const {
    const std::int64_t across = ceil_div(width, Side);
    const std::int64_t down = ceil_div(height, Side);
    const std::int64_t top = tile / across % down * Side - margin;
    const std::int64_t left = tile % across * Side - margin;
    const StridedRun image = data.from(tile / (across * down) * height * width * channels + channel);
#pragma GCC unroll 1
    for (std::int64_t h = top; h < top + span; ++h) {
      const std::int64_t pixel = upside_down ? height * width - 1 - (h * width + left) : h * width + left;
      const std::int64_t end = h >= 0 && h < height ? std::min(span, width - left) : 0;
      visitor(h - top,
              Row{left < 0 ? -left : 0, end, image.from(pixel * channels), upside_down ? -channels : channels});
    }
  }
};

/// For each block of `lanes` channels and each product, a matrix with a row for each tile.
template <int Side>
class Spectrum {
 public:
  static constexpr std::int64_t products = std::int64_t{Side + 2} * (Side + 2);

  /// An odd number of rows, since matrices a power of two apart would fight over the same places in the cache.
  Spectrum(std::int64_t tiles, std::int64_t channels)
      : plane_((tiles | 1) * lanes), values_(ceil_div(channels, lanes) * products * plane_) {}

  float* matrix(std::int64_t block, std::int64_t product) const {
    return values_.data() + (block * products + product) * plane_;
  }

  /// Transforms `tiles` into the rows from `row` on. Lanes beyond the channels are zero.
  template <const auto& M>
  void fill(const Tiled<Side>& source, Range tiles, Range channels, std::int64_t row = 0) const {
    for_each_square(tiles, channels, row, [=, plane = plane_](auto set, float* square, std::int64_t tile, Range block) {
      alignas(64) float half[M.columns][M.rows][lanes];
      source.for_each_row(tile, M.columns, block.first, [&](std::int64_t i, const auto& stored) {
#pragma GCC unroll 1
        for (std::int64_t j = 0; j < M.columns; ++j) {
          if (j < stored.begin || j >= stored.end) {
            convert_lanes<set>(half[i][j], zeros);
            continue;
          }
          stored.pixel(j).from(source.ahead()).prefetch(lanes);
          read_lanes<set>(half[i][j], stored.pixel(j), block.count);
        }
        apply<M>(half[i][0], lanes, half[i][0], lanes);
      });
      for (int j = 0; j < M.rows; ++j) {
        prefetch_next_tile(square + j * plane, plane);
        apply<M>(square + j * plane, M.rows * plane, half[0][j], M.rows * lanes);
      }
    });
  }

  template <const auto& M>
  void write(const Tiled<Side>& target, Range tiles, Range channels, bool accumulate) const {
    for_each_square(tiles, channels, 0, [=, plane = plane_](auto set, float* square, std::int64_t tile, Range block) {
      alignas(64) float half[M.rows][M.columns][lanes];
      for (int j = 0; j < M.columns; ++j) {
        prefetch_next_tile(square + j * plane, plane);
        apply<M>(half[0][j], M.columns * lanes, square + j * plane, M.columns * plane);
      }
      target.for_each_row(tile, M.rows, block.first, [&](std::int64_t i, const auto& stored) {
        apply<M>(half[i][0], lanes, half[i][0], lanes);
        for (std::int64_t j = stored.begin; j < stored.end; ++j) {
          if (float held[lanes]; accumulate) {
            read_some_lanes(held, stored.pixel(j), block.count);
            for (std::int64_t c = 0; c < lanes; ++c) half[i][j][c] += held[c];
          }
          stored.pixel(j).from(target.ahead()).prefetch(lanes);
          write_lanes<set>(stored.pixel(j), half[i][j], block.count);
        }
      });
    });
  }

 private:
  static constexpr float zeros[lanes] = {};

  static void prefetch_next_tile(const float* column, std::int64_t plane) {
    for (std::int64_t i = 0; i < products; i += Side + 2) {
      StridedRun(column + i * plane + lanes, float32).prefetch(lanes);
    }
  }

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
