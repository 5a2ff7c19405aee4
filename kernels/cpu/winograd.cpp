#include "halfstep/kernels/cpu/winograd.h"

#include <algorithm>

#include "halfstep/kernels/cpu/line.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/winograd_matrices.h"

namespace halfstep::kernels::cpu {
namespace {

using Result = Convolution::Result;

constexpr std::int64_t products = 36;
/// Channels that are transformed together, in the nearest cache.
constexpr std::int64_t lanes = 64;

/// A square of pixels, each a run of channels.
struct Square {
  float* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

template <const auto& M>
void apply_once(float* out, std::int64_t out_stride, const float* in, std::int64_t in_stride, std::int64_t count) {
  HALFSTEP_INDEPENDENT
  for (std::int64_t c = 0; c < count; ++c) {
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

/// out = M in M', for `count` channels, at most `lanes`.
template <const auto& M>
void transform(Square out, Square in, std::int64_t count) {
  vectorised([=] {
    alignas(64) float half[M.rows][M.columns][lanes];
    for (int j = 0; j < M.columns; ++j) {
      apply_once<M>(half[0][j], M.columns * lanes, in.data + j * in.column_stride, in.row_stride, count);
    }
    for (int i = 0; i < M.rows; ++i) {
      apply_once<M>(out.data + i * out.row_stride, out.column_stride, half[i][0], lanes, count);
    }
  });
}

struct Range {
  std::int64_t first;
  std::int64_t count;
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

  std::int64_t tiles_per_image() const { return ceil_div(height, 4) * ceil_div(width, 4); }

  /// Calls `visitor(i, j, line)` for each pixel of a tile that lies inside its image.
  template <class Visitor>
  void for_each_pixel(std::int64_t tile, int side, std::int64_t channel, const Visitor& visitor) const {
    const std::int64_t image = tile / tiles_per_image();
    const std::int64_t top = tile % tiles_per_image() / ceil_div(width, 4) * 4 - margin;
    const std::int64_t left = tile % ceil_div(width, 4) * 4 - margin;
    for (std::int64_t h = std::max<std::int64_t>(top, 0); h < std::min(top + side, height); ++h) {
      for (std::int64_t w = std::max<std::int64_t>(left, 0); w < std::min(left + side, width); ++w) {
        const std::int64_t pixel = upside_down ? height * width - 1 - (h * width + w) : h * width + w;
        visitor(h - top, w - left, data.from((image * height * width + pixel) * channels + channel));
      }
    }
  }
};

/// (36, tiles, channels): a matrix for each product.
struct Spectrum {
  Spectrum(Range tiles, Range channels) : tiles(tiles), channels(channels) {}

  View view() const {
    return {values.data(), float32, {products, tiles.count, channels.count}, {plane, channels.count, 1}};
  }
  View transposed() const {
    return {values.data(), float32, {products, channels.count, tiles.count}, {plane, 1, channels.count}};
  }

  /// Calls `body(square, tile, first channel, count)` for all of it, on all threads.
  template <class Body>
  void for_each_square(const Body& body) const {
    parallel_for(tiles.count, 4, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t t = begin; t < end; ++t) {
        for (std::int64_t c = 0; c < channels.count; c += lanes) {
          body(Square{values.data() + t * channels.count + c, 6 * plane, plane}, tiles.first + t, channels.first + c,
               std::min(lanes, channels.count - c));
        }
      }
    });
  }

  template <const auto& M>
  void fill_from(const Tiled& source) const {
    for_each_square([&](Square square, std::int64_t tile, std::int64_t channel, std::int64_t count) {
      alignas(64) float pixels[M.columns][M.columns][lanes] = {};
      source.for_each_pixel(tile, M.columns, channel, [&](std::int64_t i, std::int64_t j, const Line& line) {
        Line(pixels[i][j], float32).write(count, line.read(count, pixels[i][j]));
      });
      transform<M>(square, {pixels[0][0], M.columns * lanes, lanes}, count);
    });
  }

  template <const auto& M>
  void write_to(const Tiled& target, bool accumulate) const {
    for_each_square([&](Square square, std::int64_t tile, std::int64_t channel, std::int64_t count) {
      alignas(64) float pixels[M.rows][M.rows][lanes];
      transform<M>({pixels[0][0], M.rows * lanes, lanes}, square, count);
      target.for_each_pixel(tile, M.rows, channel, [&](std::int64_t i, std::int64_t j, const Line& line) {
        if (float buffer[lanes]; accumulate) {
          const float* held = line.read(count, buffer);
          for (std::int64_t c = 0; c < count; ++c) pixels[i][j][c] += held[c];
        }
        line.write<float>(count, pixels[i][j]);
      });
    });
  }

  Range tiles;
  Range channels;
  /// With a gap, since 36 planes a power of two apart would fight over the same places in the cache.
  std::int64_t plane = tiles.count * channels.count + 80;
  Workspace<float> values{products * plane};
};

/// Calls `body` on nearly equal ranges of about `most` that cover [0, count).
template <class Body>
void for_each_range(std::int64_t count, std::int64_t most, const Body& body) {
  const std::int64_t size = ceil_div(count, ceil_div(count, std::max<std::int64_t>(most, 1)));
  for (std::int64_t first = 0; first < count; first += size) body(Range{first, std::min(size, count - first)});
}

std::int64_t count_tiles(const Convolution& p) {
  return p.batch * ceil_div(p.height.input, 4) * ceil_div(p.width.input, 4);
}

}  // namespace

bool suits_winograd(const Convolution& p) {
  const auto is_plain = [](const Axis& axis) { return axis == Axis{.input = axis.input, .kernel = 3, .padding = 1}; };
  // It takes enough tiles to pay for transforming the filters, and tiles that are mostly full.
  return p.dtype != float64 && is_plain(p.height) && is_plain(p.width) && p.groups == 1 &&
         std::min(p.channels, p.filters) >= 32 && count_tiles(p) >= 64 &&
         8 * count_tiles(p) <= p.batch * p.height.input * p.width.input;
}

void convolve_winograd(Backend& backend, const Convolution& p, void* x, void* w, void* y) {
  // The input gradient is a forward convolution of y's gradient, with the filters turned round.
  const bool backwards = p.result == Result::x;
  const Tiled xs{Line(x, p.dtype), p.height.input, p.width.input, p.channels, backwards ? 0 : 1};
  const Tiled ys{Line(y, p.dtype), p.height.input, p.width.input, p.filters, backwards ? 1 : 0};
  const Tiled ws{Line(w, p.dtype), 3, 3, p.channels, 0, backwards};
  const Tiled& wide = backwards ? ys : xs;    // Read in 6x6 tiles.
  const Tiled& narrow = backwards ? xs : ys;  // In 4x4 tiles.
  const Range all{0, wide.channels};

  // Each spectrum is held to a few megabytes: the filters' by taking the narrow side's channels in parts.
  constexpr std::int64_t most_values = std::int64_t{1} << 16;
  for_each_range(narrow.channels, most_values / wide.channels, [&](Range part) {
    const Spectrum filters(backwards ? all : part, backwards ? part : all);
    if (p.result != Result::w) filters.fill_from<winograd::g>(ws);

    for_each_range(count_tiles(p), std::max<std::int64_t>(most_values / 4 / wide.channels, 128), [&](Range tiles) {
      const Spectrum inputs(tiles, all);
      const Spectrum outputs(tiles, part);
      inputs.fill_from<winograd::b_transposed>(wide);
      if (p.result == Result::w) {
        outputs.fill_from<winograd::a>(narrow);
        backend.matmul(filters.view(), outputs.transposed(), inputs.view(), tiles.first > 0);
      } else {
        backend.matmul(outputs.view(), inputs.view(), backwards ? filters.view() : filters.transposed(), false);
        outputs.write_to<winograd::a_transposed>(narrow, p.accumulate);
      }
    });
    if (p.result == Result::w) filters.write_to<winograd::g_transposed>(ws, false);
  });
}

}  // namespace halfstep::kernels::cpu
