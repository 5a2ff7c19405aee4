// Goto and van de Geijn's scheme ("Anatomy of high-performance matrix multiplication", 2008). A block of b is packed to
// fill half of the second cache. A strip of a few rows of a stays in the first cache while it meets all of that block,
// a panel of columns at a time, and the sums for one strip and one panel stay in registers.
#include "halfstep/kernels/cpu/matmul/gemm.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "halfstep/kernels/cpu/matmul/micro_kernel.h"
#include "halfstep/kernels/cpu/matmul/pack.h"
#include "halfstep/kernels/cpu/simd/prefetcher.h"

namespace halfstep::kernels::cpu {
namespace {

constexpr std::int64_t block_depth = longest_packed_side;
constexpr std::int64_t block_columns = longest_packed_side;
constexpr std::int64_t block_rows = 96;
/// The most rows that share one packing of b.
constexpr std::int64_t tile_rows = 1056;
/// With so few rows, packing b would cost more than the matmul.
constexpr std::int64_t thin_rows = 4;

template <class T, Isa Set>
struct Gemm {
  // The sums take three quarters of the vector registers. With 32 of those, 6 by 4 needs fewer loads than 12 by 2.
  static constexpr std::int64_t strip_rows = 6;
  using Kernel = MicroKernel<T, Set, strip_rows, Set == Isa::avx512 ? 4 : 2>;
  static constexpr std::int64_t lanes = Kernel::lanes;
  static constexpr std::int64_t panel_columns = Kernel::columns;
  /// Fetching so many cache lines at each panel brings in a strip's worth of a, or of the result.
  static constexpr std::int64_t lines_per_panel = strip_rows * panel_columns * sizeof(T) / 64;

  static void copy_row(T* out, const Matrix& m, std::int64_t row) { read_row<Set>(out, m.row(row), m.columns); }

  /// A tile's memory. The sums have room for whole strips and panels.
  struct Room {
    T* strips;
    T* panels;
    T* sums;
    std::int64_t stride;
  };

  /// Adds the terms from `k` on of a block of rows, for which b is packed. After the last terms it stores the result.
  static void multiply_block(const Matmul& p, std::int64_t first, std::int64_t k, const Room& room) {
    const Matrix a = p.a.block(first, k, block_rows, block_depth);
    const bool by_rows = a.column_stride == 1;
    const bool is_last = k + a.columns == p.a.columns;
    // The rows from `top` on, or after the last of them the first ones of the next terms.
    const auto ahead = [&](std::int64_t top, std::int64_t rows) {
      const bool wraps = top >= p.a.rows;
      return Prefetcher(p.a.block(wraps ? 0 : top, wraps ? k + a.columns : k, rows, block_depth));
    };
    Prefetcher next;
    if (!by_rows) {
      pack<Set, strip_rows>(room.strips, a.transposed());
      next = ahead(first + block_rows, block_rows);
    }
    for (std::int64_t top = 0; top < a.rows; top += strip_rows) {
      const Matmul strip = p.block(first + top, 0, strip_rows, p.out.columns);
      T* packed = by_rows ? room.strips : room.strips + top * a.columns;
      T* sums = room.sums + (p.a.columns > block_depth ? first + top : 0) * room.stride;
      for (std::int64_t r = 0; by_rows && r < strip_rows; ++r) {
        copy_row(packed + r * block_depth, a, std::min(top + r, a.rows - 1));
      }
      if (by_rows) next = ahead(first + top + strip_rows, strip_rows);
      Prefetcher result = is_last ? Prefetcher(strip.out) : Prefetcher();
      for (std::int64_t c = 0; c < p.out.columns; c += panel_columns) {
        next.fetch(lines_per_panel);
        result.fetch<Intent::write>(lines_per_panel);
        const T* panel = room.panels + c * a.columns;
        by_rows ? Kernel::template multiply<block_depth, 1>(packed, panel, a.columns, sums + c, room.stride, k > 0)
                : Kernel::template multiply<1, strip_rows>(packed, panel, a.columns, sums + c, room.stride, k > 0);
      }
      if (is_last) store(strip, sums, room.stride);
    }
  }

  static void multiply_thin(const Matmul& p, T* sums, std::int64_t stride) {
    constexpr std::int64_t run = run_length;
    alignas(64) T left[thin_rows][run];
    alignas(64) T buffer[run];
    std::fill_n(sums, p.a.rows * stride, T(0));
    for (std::int64_t first = 0; first < p.a.columns; first += run) {
      const Matrix b = p.b.block(first, 0, run, p.b.columns);
      for (std::int64_t r = 0; r < p.a.rows; ++r) copy_row(left[r], p.a.block(r, first, 1, run), 0);
      for (std::int64_t k = 0; b.column_stride == 1 && k < b.rows; ++k) {
        const T* row = b.row(k).read(b.columns, buffer);
        for (std::int64_t r = 0; r < p.a.rows; ++r) {
          HALFSTEP_INDEPENDENT
          for (std::int64_t c = 0; c < b.columns; ++c) sums[r * stride + c] += left[r][k] * row[c];
        }
      }
      for (std::int64_t c = 0; b.column_stride != 1 && c < b.columns; ++c) {
        const T* column = b.transposed().row(c).read(b.rows, buffer);
        for (std::int64_t r = 0; r < p.a.rows; ++r) sums[r * stride + c] += dot(left[r], column, b.rows);
      }
    }
  }

  static T dot(const T* a, const T* b, std::int64_t count) {
    typename Kernel::Vector left = {};
    typename Kernel::Vector right = {};
    std::int64_t i = 0;
    for (; i + 2 * lanes <= count; i += 2 * lanes) {
      left += Kernel::vector_at(a + i) * Kernel::vector_at(b + i);
      right += Kernel::vector_at(a + i + lanes) * Kernel::vector_at(b + i + lanes);
    }
    left += right;
    T total = 0;
    for (std::int64_t lane = 0; lane < lanes; ++lane) total += left[lane];
    for (; i < count; ++i) total += a[i] * b[i];
    return total;
  }

  static void store(const Matmul& p, T* sums, std::int64_t stride) {
    alignas(64) T buffer[block_columns];
    const auto factor = static_cast<T>(p.factor);
    for (std::int64_t r = 0; r < p.out.rows; ++r, sums += stride) {
      const T* held = p.accumulate ? p.out.row(r).read(p.out.columns, buffer) : nullptr;
      for (std::int64_t c = 0; factor != 1 && c < p.out.columns; ++c) sums[c] *= factor;
      for (std::int64_t c = 0; held != nullptr && c < p.out.columns; ++c) sums[c] += held[c];
      write_row<Set>(p.out.row(r), sums, p.out.columns);
    }
  }

  /// A matmul of at most `tile_rows` by `block_columns` results.
  static void multiply_tile(const Matmul& p, bool is_thin) {
    thread_local std::vector<T> memory;  // Attention calls this too often to go to the allocator each time.
    const std::int64_t stride = ceil_div(p.out.columns, panel_columns) * panel_columns;
    memory.resize(std::max<std::size_t>(
        memory.size(), block_depth * (block_rows + stride) + (p.out.rows + strip_rows) * stride + lanes));
    void* start = memory.data();
    std::size_t bytes = memory.size() * sizeof(T);
    T* strips = static_cast<T*>(std::align(Kernel::vector_bytes, 0, start, bytes));
    T* panels = strips + block_depth * block_rows;
    T* sums = panels + block_depth * stride;
    if (is_thin) {
      multiply_thin(p, sums, stride);
      return store(p, sums, stride);
    }
    const Room room{strips, panels, sums, stride};
    for (std::int64_t k = 0; k < p.a.columns; k += block_depth) {
      pack<Set, panel_columns>(panels, p.b.block(k, 0, block_depth, p.b.columns));
      for (std::int64_t top = 0; top < p.a.rows; top += block_rows) multiply_block(p, top, k, room);
    }
  }
};

/// A matmul cut into tiles of the result.
class Tiling {
 public:
  Tiling(const Matmul& matmul, std::int64_t threads) : p_(matmul) {
    is_thin_ = p_.a.rows <= thin_rows || p_.a.columns == 0;
    // Packing b by columns is a transposition. For a few rows times a large weight, turning the matmul round is less.
    if (!is_thin_ && p_.b.column_stride != 1 && 8 * p_.a.rows <= std::min(p_.a.columns, p_.b.columns)) {
      p_ = p_.transposed();
    }
    across_ = ceil_div(p_.out.columns, block_columns);
    down_ = ceil_div(p_.out.rows, p_.a.columns == 0 ? thin_rows : tile_rows);
    while (count() % threads != 0 && count() < 8 * threads) {
      if (std::max(p_.out.rows / down_, p_.out.columns / across_) < 64) break;
      ++(p_.out.rows / down_ >= p_.out.columns / across_ ? down_ : across_);
    }
  }

  std::int64_t count() const { return down_ * across_; }

  void run(std::int64_t tile) const {
    const std::int64_t rows = ceil_div(p_.out.rows, down_);
    const std::int64_t columns = ceil_div(ceil_div(p_.out.columns, across_), 64) * 64;
    const std::int64_t top = tile / across_ * rows;
    const std::int64_t left = tile % across_ * columns;
    if (top >= p_.out.rows || left >= p_.out.columns) return;
    const Matmul part = p_.block(top, left, rows, columns);
    part.out.dtype == float64 ? run_as<double>(part) : run_as<float>(part);
  }

 private:
  template <class T>
  void run_as(const Matmul& part) const {
    with_isa([&](auto set) { Gemm<T, set>::multiply_tile(part, is_thin_); });
  }

  Matmul p_;
  bool is_thin_;
  std::int64_t down_;
  std::int64_t across_;
};

}  // namespace

void Matmul::run_on_this_thread() const {
  const Tiling tiling(*this, 1);
  for (std::int64_t tile = 0; tile < tiling.count(); ++tile) tiling.run(tile);
}

void Matmul::run() const {
  if (std::max(out.rows, 2 * thin_rows) * out.columns * a.columns < 32 * thread_grain) return run_on_this_thread();
  const Tiling tiling(*this, num_threads());
  share_out(tiling.count(), [&](std::int64_t tile) { tiling.run(tile); });
}

}  // namespace halfstep::kernels::cpu
