// A row of the result is the sum of b's rows, each times an element of a. A bit mask tells which of those elements are
// not zero, and the others are passed over. Every multiply-add then needs a load, so b's rows stay in the first cache.
#include "halfstep/kernels/cpu/matmul/sparse_matmul.h"

#include <bit>

#include "halfstep/kernels/cpu/matmul/micro_kernel.h"
#include "halfstep/kernels/cpu/matmul/pack.h"
#include "halfstep/kernels/cpu/simd/prefetcher.h"
#include "halfstep/kernels/cpu/simd/store_sums.h"

namespace halfstep::kernels::cpu {
namespace {

constexpr std::int64_t tile_rows = 256;
constexpr std::int64_t tile_columns = 512;
constexpr std::int64_t block_depth = 64;
/// Both operands are packed a cache line wide.
constexpr std::int64_t width = 16;

using Mask = std::uint64_t;

template <Isa Set>
class SparseTile {
 public:
  void multiply(const Matmul& p) {
    std::fill_n(sums_[0][0], ceil_div(p.b.columns, panel_columns) * tile_rows * panel_columns, 0.0F);
    for (std::int64_t k = 0; k < p.a.columns; k += block_depth) {
      // The last block is moved back to be whole, and leaves out what the one before it did.
      const std::int64_t first = std::min(k, p.a.columns - block_depth);
      const Mask fresh = ~Mask{0} << (k - first);
      pack<Set, width>(a_[0][0], p.a.block(0, first, tile_rows, block_depth).transposed());
      find_nonzeros(p.a.rows);
      const bool is_last = first + block_depth == p.a.columns;
      Prefetcher next_a(p.a.block(0, first + block_depth, tile_rows, block_depth));
      for (std::int64_t left = 0; left < p.b.columns; left += panel_columns) {
        const Matrix b = p.b.block(first, left, block_depth, panel_columns);
        if (b.columns < panel_columns) std::fill_n(b_[0][0], block_depth * panel_columns, 0.0F);
        pack<Set, width>(b_[0][0], b);
        // Zero times an infinity is NaN, and the loss scaler must get to see that.
        const Mask forced = is_b_finite() ? 0 : fresh;
        const Matmul part = p.block(0, left, tile_rows, panel_columns);
        const bool wraps = left + b.columns == p.b.columns;
        Prefetcher next_b(
            p.b.block(wraps ? first + block_depth : first, wraps ? 0 : left + b.columns, block_depth, panel_columns));
        auto& sums = sums_[left / panel_columns];
        for (std::int64_t r = 0; r < p.a.rows; ++r) {
          next_a.fetch(2);
          next_b.fetch(2);
          add_rows(sums[r], a_[r / width][0] + r % width, (nonzeros_[r] & fresh) | forced);
        }
        if (is_last) store_sums<Set>(part, {sums, float32, part.out.rows, part.out.columns, panel_columns});
      }
    }
  }

 private:
  using Vectors = MicroKernel<float, Set, 1, 1>;
  using Vector = typename Vectors::Vector;
  static constexpr std::int64_t lanes = Vectors::lanes;
  static constexpr std::int64_t panel_columns = Set == Isa::portable ? 32 : 64;

  void find_nonzeros(std::int64_t rows) {
    for (std::int64_t top = 0; top < rows; top += width) {
      alignas(64) std::uint32_t halves[2][width] = {};
      for (int k = 0; k < block_depth; ++k) {
#pragma GCC unroll 1
        for (int r = 0; r < width; ++r) halves[k / 32][r] |= std::uint32_t{a_[top / width][k][r] != 0} << k % 32;
      }
      for (int r = 0; r < width; ++r) nonzeros_[top + r] = halves[0][r] | Mask{halves[1][r]} << 32;
    }
  }

  bool is_b_finite() const {
    const float* values = b_[0][0];
    float zeros[panel_columns] = {};
    for (std::int64_t k = 0; k < block_depth; ++k) {
      for (std::int64_t c = 0; c < panel_columns; ++c) zeros[c] += 0 * values[k * panel_columns + c];
    }
    int faults = 0;
    for (const float zero : zeros) faults |= int{zero != 0};
    return faults == 0;
  }

  void add_rows(float* sums, const float* factors, Mask mask) const {
    Vector held[panel_columns / lanes] = {};
    asm("" : "+r"(factors));  // As below.
    for (; mask != 0; mask &= mask - 1) {
      const std::size_t at = static_cast<unsigned>(std::countr_zero(mask)) * unsigned{width};
      const float* row = b_[0][0] + at;
      asm("" : "+r"(row));  // Keeps the address in one register. With two, a multiply-add costs Intel's cores double.
#pragma GCC unroll 8
      for (std::int64_t c = 0; c < panel_columns; c += lanes) {
        held[c / lanes] += factors[at] * Vectors::vector_at(row + c / width * block_depth * width + c % width);
      }
    }
#pragma GCC unroll 8
    for (std::int64_t c = 0; c < panel_columns; c += lanes) Vectors::vector_at(sums + c) += held[c / lanes];
  }

  /// A block of a, transposed, and a panel of b.
  alignas(64) float a_[tile_rows / width][block_depth][width];
  alignas(64) float b_[panel_columns / width][block_depth][width];
  alignas(64) float sums_[tile_columns / panel_columns][tile_rows][panel_columns];
  Mask nonzeros_[tile_rows];
};

/// The share of nonzero elements at some scattered places.
double sampled_density(const Matrix& m) {
  constexpr int samples = 128;
  int nonzeros = 0;
  for (std::int64_t i = 0; i < samples; ++i) {
    const Matrix place = m.block(i * m.rows / samples, i * 7919 % m.columns, 1, 1);
    nonzeros += int{detail::load<float>(place.data, m.dtype, 0) != 0};
  }
  return static_cast<double>(nonzeros) / samples;
}

}  // namespace

bool multiply_sparse(const Matmul& matmul, double density) {
  if (matmul.out.dtype == float64 || std::min({matmul.a.rows, matmul.b.rows, matmul.b.columns}) < 128) return false;
  Matmul p = matmul;
  if (sampled_density(p.a) > density) {
    if (sampled_density(p.b) > density) return false;
    p = p.transposed();
  }
  // With wide tiles, `a` is packed less often. But every thread should get a few of them.
  const std::int64_t down = ceil_div(p.out.rows, tile_rows);
  std::int64_t columns = tile_columns;
  while (columns > 128 && down * ceil_div(p.out.columns, columns) < 2 * std::int64_t{num_threads()}) columns /= 2;
  const std::int64_t across = ceil_div(p.out.columns, columns);
  share_out(down * across, [&](std::int64_t i) {
    const Matmul part = p.block(i / across * tile_rows, i % across * columns, tile_rows, columns);
    with_isa([&](auto set) {
      const Workspace<SparseTile<set>> tile(1);
      tile.data()->multiply(part);
    });
  });
  return true;
}

}  // namespace halfstep::kernels::cpu
