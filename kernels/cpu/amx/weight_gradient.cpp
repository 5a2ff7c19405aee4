#include "halfstep/kernels/cpu/amx/weight_gradient.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "halfstep/kernels/cpu/amx/tiles.h"
#include "halfstep/kernels/cpu/onednn/onednn.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels::cpu::amx {
namespace {

/// Images in a product, and the channels or filters of two tiles.
constexpr std::int64_t span = 32;

/// 16 channels of one pixel, where row r pairs images 2r and 2r + 1. Those beyond `images` are zeros.
void pair_images(Tile& tile, const std::uint16_t* pixel, std::int64_t image_stride, std::int64_t images) {
  static constexpr std::uint16_t zeros[16] = {};
  for (std::int64_t r = 0; r < 16; ++r) {
    const std::uint16_t* even = 2 * r < images ? pixel + 2 * r * image_stride : zeros;
    const std::uint16_t* odd = 2 * r + 1 < images ? pixel + (2 * r + 1) * image_stride : zeros;
    HALFSTEP_INDEPENDENT
    for (int c = 0; c < 16; ++c) tile.words[r][c] = even[c] | std::uint32_t{odd[c]} << 16;
  }
}

/// Four perfect shuffles of the rows.
void transpose(Tile& tile) {
  using Row [[gnu::vector_size(64)]] = std::uint32_t;
  Row rows[16];
  std::memcpy(rows, &tile, sizeof tile);
  for (int round = 0; round < 4; ++round) {
    Row next[16];
    for (std::size_t r = 0; r < 8; ++r) {
      next[2 * r] =
          __builtin_shufflevector(rows[r], rows[r + 8], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      next[2 * r + 1] =
          __builtin_shufflevector(rows[r], rows[r + 8], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    std::memcpy(rows, next, sizeof rows);
  }
  std::memcpy(&tile, rows, sizeof tile);
}

/// The work comes in bands: a few rows of y, for 32 images. Their rows of x are packed once, and stay in the cache.
class Bands {
 public:
  Bands(const Convolution& p, const void* x, const void* y)
      : p_(p), x_(static_cast<const std::uint16_t*>(x)), y_(static_cast<const std::uint16_t*>(y)) {}

  std::int64_t count() const { return ceil_div(p_.batch, span) * per_group_; }

  /// Adds bands `first` to `end` to the sums of filters `k` to `last`. The sums are laid out as the weight.
  template <class Tiles>
  void add(float* sums, std::int64_t first, std::int64_t end, std::int64_t k, std::int64_t last) const {
    const std::int64_t most_pixels = ((rows_ - 1) * p_.height.stride + p_.height.reach()) * p_.width.input;
    const Workspace<Tile> xs(most_pixels * p_.channels / 16);
    const Workspace<Tile> ys(2 * rows_ * p_.width.output());
    Tiles tiles;
    for (std::int64_t index = first; index < end; ++index) {
      const Band band = band_at(index);
      for (std::int64_t c = 0; c < p_.channels; c += span) {
        pack<false>(xs.data() + c / 16 * most_pixels, x_ + c, p_.x_per_image(), p_.channels, band.image,
                    band.x_top * p_.width.input, band.x_bottom * p_.width.input);
      }
      for (std::int64_t filter = k; filter < last; filter += span) {
        pack<true>(ys.data(), y_ + filter, p_.y_per_image(), p_.filters, band.image, band.top * p_.width.output(),
                   band.bottom * p_.width.output());
        for (std::int64_t c = 0; c < p_.channels; c += span) {
          for (std::int64_t tap = 0; tap < taps_; ++tap) {
            float* corner = sums + (filter * taps_ + tap) * p_.channels + c;
            add_tap(tiles, corner, band, tap, xs.data() + c / 16 * most_pixels, ys.data());
          }
        }
      }
    }
  }

 private:
  struct Band {
    std::int64_t image;
    std::int64_t top;
    std::int64_t bottom;
    std::int64_t x_top;
    std::int64_t x_bottom;
  };

  Band band_at(std::int64_t index) const {
    const Axis& h = p_.height;
    const std::int64_t top = index % per_group_ * rows_;
    const std::int64_t bottom = std::min(top + rows_, h.output());
    return {index / per_group_ * span, top, bottom, std::max<std::int64_t>(top * h.stride - h.padding, 0),
            std::min((bottom - 1) * h.stride - h.padding + h.reach(), h.input)};
  }

  /// Two tiles for each pixel from `first` to `end`. A left operand has its sum along its rows, and so is transposed.
  template <bool IsLeft>
  void pack(Tile* to, const std::uint16_t* from, std::int64_t image_stride, std::int64_t channels, std::int64_t image,
            std::int64_t first, std::int64_t end) const {
    vectorised([=, images = p_.batch - image] {
      for (std::int64_t i = 2 * first; i < 2 * end; ++i) {
        pair_images(to[i - 2 * first], from + image * image_stride + i / 2 * channels + i % 2 * 16, image_stride,
                    images);
        if (IsLeft) transpose(to[i - 2 * first]);
      }
    });
  }

  /// 32 filters by 32 channels, in four tiles.
  template <class Tiles>
  void add_tap(Tiles& tiles, float* corner, const Band& band, std::int64_t tap, const Tile* xs, const Tile* ys) const {
    const std::int64_t row_bytes = taps_ * p_.channels * 4;
    float* lower = corner + 16 * taps_ * p_.channels;
    tiles.template load<0>(corner, row_bytes);
    tiles.template load<1>(corner + 16, row_bytes);
    tiles.template load<2>(lower, row_bytes);
    tiles.template load<3>(lower + 16, row_bytes);
    const Axis width = p_.width;
    const std::int64_t columns = width.output();
    const std::int64_t across = tap % width.kernel;
    for (std::int64_t row = band.top; row < band.bottom; ++row) {
      const std::int64_t h = p_.height.source(row, tap / width.kernel);
      for (std::int64_t column = 0; h >= 0 && column < columns; ++column) {
        const std::int64_t w = width.source(column, across);
        if (w < 0) continue;
        const Tile* a = ys + 2 * ((row - band.top) * columns + column);
        const Tile* b = xs + 2 * ((h - band.x_top) * width.input + w);
        tiles.template load<4>(a);
        tiles.template load<6>(b);
        tiles.template multiply_add<0, 4, 6>();
        tiles.template load<7>(b + 1);
        tiles.template multiply_add<1, 4, 7>();
        tiles.template load<5>(a + 1);
        tiles.template multiply_add<2, 5, 6>();
        tiles.template multiply_add<3, 5, 7>();
      }
    }
    tiles.template store<0>(corner, row_bytes);
    tiles.template store<1>(corner + 16, row_bytes);
    tiles.template store<2>(lower, row_bytes);
    tiles.template store<3>(lower + 16, row_bytes);
  }

  const Convolution& p_;
  const std::uint16_t* x_;
  const std::uint16_t* y_;
  std::int64_t taps_ = p_.height.kernel * p_.width.kernel;
  /// So many that x takes about half a megabyte, beside the rows that only the first and last window reach.
  std::int64_t rows_ =
      std::clamp<std::int64_t>(8192 / (p_.height.stride * p_.width.input * p_.channels), 1, p_.height.output());
  std::int64_t per_group_ = ceil_div(p_.height.output(), rows_);
};

}  // namespace

bool is_usable() {
#ifdef __x86_64__
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  static const bool usable =
      onednn::has_matrix_unit(bfloat16) && syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  return usable;
#else
  return false;
#endif
}

bool suits(const Convolution& p) {
  return p.result == Convolution::Result::w && p.dtype == bfloat16 && p.groups == 1 && p.channels % span == 0 &&
         p.filters % span == 0 && 4 * p.batch >= 3 * ceil_div(p.batch, span) * span;
}

// Threads share out the filters and, where the weight is small enough for each to have sums of its own, the bands. How
// depends on the shape alone, so the bits are the same with any number of threads.
void weight_gradient(const Convolution& p, const void* x, void* w, const void* y, bool on_hardware) {
  constexpr std::int64_t filters_together = 128;
  const Bands bands(p, x, y);
  const std::int64_t parts =
      std::clamp<std::int64_t>((1 << 20) / p.w_size(), 1, std::min<std::int64_t>(bands.count(), 16));
  const std::int64_t per_filter = p.w_size() / p.filters;
  const Workspace<float> sums(parts * p.w_size());
  share_out(parts * ceil_div(p.filters, filters_together), [&](std::int64_t task) {
    const std::int64_t part = task % parts;
    const std::int64_t k = task / parts * filters_together;
    const std::int64_t last = std::min(k + filters_together, p.filters);
    float* own = sums.data() + part * p.w_size();
    std::fill(own + k * per_filter, own + last * per_filter, 0.0F);
    const auto add = on_hardware ? &Bands::add<RealTiles> : &Bands::add<PlainTiles>;
    (bands.*add)(own, part * bands.count() / parts, (part + 1) * bands.count() / parts, k, last);
  });
  for (std::int64_t part = 1; part < parts; ++part) {
    add_array(sums.data(), StridedRun(sums.data() + part * p.w_size(), float32), p.w_size());
  }
  round_array(StridedRun(w, bfloat16), sums.data(), p.w_size());
}

}  // namespace halfstep::kernels::cpu::amx
