// Each stretch of a row of a, or of a column of b, is rounded to whole multiples of its own unit. That is a power of
// two, so most 16-bit values stay as they are, and just large enough to keep the stretch's norm under 2^15.5 units. By
// the Cauchy-Schwarz inequality, the product of two stretches then fits 32 bits. Such products are summed in FP32.
#include "halfstep/kernels/cpu/fixed_product.h"

#include <atomic>
#include <bit>
#include <cmath>

#include "halfstep/kernels/cpu/store_sums.h"
#include "halfstep/kernels/probing.h"

namespace halfstep::kernels::cpu {

#ifdef __x86_64__
namespace {

constexpr std::int64_t stretch = 256;
constexpr std::int64_t width = 16;
constexpr std::int64_t tile_side = 128;
constexpr std::int64_t strip_rows = 4;

/// A stretch of each of 16 columns of b, or rows of a.
struct Panel {
  /// Two neighbours in a stretch share 32 bits.
  alignas(64) std::int32_t pairs[stretch / 2][width];
  alignas(64) float units[width];

  /// `values` has `depth` rows of 16. Returns false if integers cannot stand for them, as for an infinity.
  [[gnu::target("avx2,fma")]] bool choose_units(const float* values, std::int64_t depth) {
    std::int32_t largest[width] = {};  // Read as integers, positive floats keep their order, and NaN comes last.
    for (std::int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 1
      for (int c = 0; c < width; ++c) {
        largest[c] = std::max(largest[c], std::bit_cast<std::int32_t>(std::abs(values[k * width + c])));
      }
    }
    float inverses[width];
    for (int c = 0; c < width; ++c) {
      units[c] = largest[c] == 0 ? 1 : std::bit_cast<float>(largest[c]);
      if (!(units[c] > 0x1p-100F && units[c] < 0x1p100F)) return false;
      inverses[c] = 1 / units[c];
    }
    float squares[width] = {};  // Relative to the largest, so that they stay in range.
    for (std::int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 1
      for (int c = 0; c < width; ++c) {
        const float share = values[k * width + c] * inverses[c];
        squares[c] += share * share;
      }
    }
    for (int c = 0; c < width; ++c) {
      // An element must also fit 16 bits, and the 1% leaves room for rounding. The leading bit is worth 2^14 units.
      const float bound = 1.01F * units[c] * std::sqrt(std::max(1.0F, squares[c] / 2));
      units[c] = std::bit_cast<float>(std::bit_cast<std::int32_t>(bound) & 0x7f800000) * 0x1p-14F;
    }
    return true;
  }

  [[gnu::target("avx2,fma")]] void round(const float* values, std::int64_t depth) {
    const __m256 inverses[] = {1 / _mm256_load_ps(units), 1 / _mm256_load_ps(units + 8)};
    for (std::int64_t k = 0; k < depth; k += 2) {
      for (std::int64_t half = 0; half < 2; ++half) {
        const float* row = values + k * width + 8 * half;
        const __m256 next = k + 1 < depth ? _mm256_load_ps(row + width) : __m256();
        const __m256i even = _mm256_cvtps_epi32(_mm256_load_ps(row) * inverses[half]);
        const __m256i odd = _mm256_slli_epi32(_mm256_cvtps_epi32(next * inverses[half]), 16);
        _mm256_store_si256(reinterpret_cast<__m256i*>(pairs[k / 2]) + half, _mm256_blend_epi16(even, odd, 0xaa));
      }
    }
  }
};

/// A matrix whose columns are rounded, in blocks of one stretch by one side of a tile.
class Rounded {
 public:
  explicit Rounded(const Matrix& m) : m_(m), depth_(ceil_div(m.rows, stretch)), panels_(blocks() * tile_side / width) {}

  std::int64_t blocks() const { return depth_ * ceil_div(m_.columns, tile_side); }
  Panel* block(std::int64_t k, std::int64_t left) const {
    return panels_.data() + (left / tile_side * depth_ + k / stretch) * (tile_side / width);
  }

  bool make_block(std::int64_t index) const {
    const std::int64_t k = index % depth_ * stretch;
    const std::int64_t left = index / depth_ * tile_side;
    const Matrix part = m_.block(k, left, stretch, tile_side);
    alignas(64) float values[stretch * tile_side];
    pack<Isa::avx2, width>(values, part);
    Panel* panel = block(k, left);
    for (std::int64_t c = 0; c < part.columns; c += width, ++panel) {
      if (!panel->choose_units(values + c * part.rows, part.rows)) return false;
      panel->round(values + c * part.rows, part.rows);
    }
    return true;
  }

 private:
  Matrix m_;
  std::int64_t depth_;
  Workspace<Panel> panels_;
};

/// Adds the products of some of a's stretches, from `top` on, with all of b's.
[[gnu::target("avx2,fma")]] void add_strip(float* sums, const Panel& a, std::int64_t top, const Panel& b,
                                           std::int64_t pairs) {
  using Sums [[gnu::vector_size(32)]] = std::int32_t;
  Sums held[strip_rows][2] = {};
#pragma GCC unroll 4
  for (std::int64_t k = 0; k < pairs; ++k) {
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < 2 * strip_rows; ++i) {
      const __m256i columns = _mm256_load_si256(reinterpret_cast<const __m256i*>(b.pairs[k]) + i % 2);
      held[i / 2][i % 2] += Sums(_mm256_madd_epi16(_mm256_set1_epi32(a.pairs[k][top + i / 2]), columns));
      asm("" : "+x"(held[i / 2][i % 2]));  // Left to regroup the additions, the compiler runs out of registers.
    }
  }
#pragma GCC unroll 8
  for (std::int64_t i = 0; i < 2 * strip_rows; ++i) {
    float* place = sums + i / 2 * tile_side + i % 2 * 8;
    const __m256 term = __builtin_convertvector(held[i / 2][i % 2], __m256) * _mm256_load_ps(b.units + i % 2 * 8);
    _mm256_store_ps(place, _mm256_load_ps(place) + term * a.units[top + i / 2]);
  }
}

void multiply_tile(const Product& whole, const Rounded& a, const Rounded& b, std::int64_t top, std::int64_t left) {
  const Product p = whole.block(top, left, tile_side, tile_side);
  alignas(64) float sums[tile_side][tile_side] = {};
  for (std::int64_t k = 0; k < p.a.columns; k += stretch) {
    const Panel* rows = a.block(k, top);
    const Panel* columns = b.block(k, left);
    const std::int64_t pairs = ceil_div(std::min(stretch, p.a.columns - k), 2);
    for (std::int64_t c = 0; c < p.out.columns; c += width) {
      for (std::int64_t r = 0; r < p.out.rows; r += strip_rows) {
        add_strip(sums[r] + c, rows[r / width], r % width, columns[c / width], pairs);
      }
    }
  }
  store_sums<Isa::avx2>(p, {sums, float32, p.out.rows, p.out.columns, tile_side});
}

}  // namespace

bool multiply_in_fixed_point(const Product& product) {
  const Matrix& out = product.out;
  if (!Probing::is_on() || !is_16_bit(out.dtype) || isa() != Isa::avx2) return false;
  const std::int64_t across = ceil_div(out.columns, tile_side);
  const std::int64_t tiles = ceil_div(out.rows, tile_side) * across;
  if (tiles < 4 || std::min({out.rows, out.columns, product.a.columns}) < tile_side) return false;

  const Rounded a(product.a.transposed());
  const Rounded b(product.b);
  std::atomic<bool> fits = true;
  share_out(a.blocks() + b.blocks(), [&](std::int64_t i) {
    with_avx2([&](auto /*set*/) {
      if (fits && !(i < a.blocks() ? a.make_block(i) : b.make_block(i - a.blocks()))) fits = false;
    });
  });
  if (!fits) return false;

  share_out(tiles, [&](std::int64_t i) {
    with_avx2([&](auto /*set*/) { multiply_tile(product, a, b, i / across * tile_side, i % across * tile_side); });
  });
  return true;
}
#else
bool multiply_in_fixed_point(const Product& /*product*/) { return false; }
#endif

}  // namespace halfstep::kernels::cpu
