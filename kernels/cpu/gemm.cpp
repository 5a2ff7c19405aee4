// Goto and van de Geijn's scheme ("Anatomy of high-performance matrix multiplication", 2008). A block of b is packed to
// fill half of the second cache. A strip of a few rows of a stays in the first cache while it meets all of that block,
// a panel of columns at a time, and the sums for one strip and one panel stay in registers.
#include "halfstep/kernels/cpu/gemm.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "halfstep/kernels/cpu/pack.h"
#include "halfstep/kernels/cpu/strip.h"

namespace halfstep::kernels::cpu {
namespace {

constexpr std::int64_t block_depth = longest_packed_side;
constexpr std::int64_t block_columns = longest_packed_side;
constexpr std::int64_t block_rows = 96;
/// The most rows that share one packing of b.
constexpr std::int64_t tile_rows = 1056;
/// With so few rows, packing b would cost more than the product.
constexpr std::int64_t thin_rows = 4;

template <class T, Isa Set>
struct Gemm {
  // The sums take three quarters of the vector registers.
  static constexpr std::int64_t strip_rows = Set == Isa::avx512 ? 12 : 6;
  using Kernel = Strip<T, Set, strip_rows, 2>;
  static constexpr std::int64_t lanes = Kernel::lanes;
  static constexpr std::int64_t panel_columns = Kernel::columns;

  static void copy_row(T* out, const Matrix& m, std::int64_t row) { read_row<Set>(out, m.row(row), m.columns); }

  /// sums (+)= a times a packed block of b. `sums` has room for whole strips and panels.
  static void multiply_block(const Matrix& a, const T* panels, std::int64_t columns, T* strips, T* sums,
                             std::int64_t stride, bool add) {
    const bool by_rows = a.column_stride == 1;
    if (!by_rows) pack<Set, strip_rows>(strips, a.transposed());
    for (std::int64_t top = 0; top < a.rows; top += strip_rows, sums += strip_rows * stride) {
      for (std::int64_t r = 0; by_rows && r < strip_rows; ++r) {
        copy_row(strips + r * block_depth, a, std::min(top + r, a.rows - 1));
      }
      for (std::int64_t c = 0; c < columns; c += panel_columns) {
        if (c < strip_rows * panel_columns) prefetch_row(a, top + strip_rows + c / panel_columns);
        const T* panel = panels + c * a.columns;
        by_rows ? Kernel::template multiply<block_depth, 1>(strips, panel, a.columns, sums + c, stride, add)
                : Kernel::template multiply<1, strip_rows>(strips + top * a.columns, panel, a.columns, sums + c, stride,
                                                           add);
      }
    }
  }

  static void multiply_thin(const Product& p, T* sums, std::int64_t stride) {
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

  static void store(const Product& p, std::int64_t top, std::int64_t rows, T* sums, std::int64_t stride) {
    alignas(64) T buffer[block_columns];
    const auto factor = static_cast<T>(p.factor);
    for (std::int64_t r = top; r < top + rows; ++r, sums += stride) {
      prefetch_row(p.out, r + 4);
      const T* held = p.accumulate ? p.out.row(r).read(p.out.columns, buffer) : nullptr;
      for (std::int64_t c = 0; factor != 1 && c < p.out.columns; ++c) sums[c] *= factor;
      for (std::int64_t c = 0; held != nullptr && c < p.out.columns; ++c) sums[c] += held[c];
      write_row<Set>(p.out.row(r), sums, p.out.columns);
    }
  }

  /// A product of at most `tile_rows` by `block_columns` results.
  static void multiply_tile(const Product& p, bool is_thin) {
    thread_local std::vector<T> memory;  // Attention calls this too often to go to the allocator each time.
    const std::int64_t stride = ceil_div(p.out.columns, panel_columns) * panel_columns;
    memory.resize(std::max<std::size_t>(
        memory.size(), block_depth * (block_rows + stride) + (p.out.rows + strip_rows) * stride + lanes));
    void* start = memory.data();
    std::size_t room = memory.size() * sizeof(T);
    T* strips = static_cast<T*>(std::align(Kernel::vector_bytes, 0, start, room));
    T* panels = strips + block_depth * block_rows;
    T* sums = panels + block_depth * stride;
    if (is_thin) {
      multiply_thin(p, sums, stride);
      return store(p, 0, p.out.rows, sums, stride);
    }
    const bool keeps_sums = p.a.columns > block_depth;
    for (std::int64_t k = 0; k < p.a.columns; k += block_depth) {
      pack<Set, panel_columns>(panels, p.b.block(k, 0, block_depth, p.b.columns));
      for (std::int64_t top = 0; top < p.a.rows; top += block_rows) {
        const Matrix a = p.a.block(top, k, block_rows, block_depth);
        T* own = keeps_sums ? sums + top * stride : sums;
        multiply_block(a, panels, p.b.columns, strips, own, stride, k > 0);
        if (k + block_depth >= p.a.columns) store(p, top, a.rows, own, stride);
      }
    }
  }
};

/// A product cut into tiles of the result.
class Tiling {
 public:
  Tiling(const Product& product, std::int64_t threads) : p_(product) {
    is_thin_ = p_.a.rows <= thin_rows || p_.a.columns == 0;
    // Packing b by columns is a transposition. For a few rows times a large weight, turning the product round is less.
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
    const std::int64_t columns = ceil_div(ceil_div(p_.out.columns, across_), 32) * 32;
    const std::int64_t top = tile / across_ * rows;
    const std::int64_t left = tile % across_ * columns;
    if (top >= p_.out.rows || left >= p_.out.columns) return;
    const Product part = p_.block(top, left, rows, columns);
    part.out.dtype == float64 ? run_as<double>(part) : run_as<float>(part);
  }

 private:
  template <class T>
  void run_as(const Product& part) const {
    with_isa([&](auto set) { Gemm<T, set>::multiply_tile(part, is_thin_); });
  }

  Product p_;
  bool is_thin_;
  std::int64_t down_;
  std::int64_t across_;
};

}  // namespace

Matrix Matrix::block(std::int64_t top, std::int64_t left, std::int64_t height, std::int64_t width) const {
  return {row(top).from(left * column_stride).data(),
          dtype,
          std::min(height, rows - top),
          std::min(width, columns - left),
          row_stride,
          column_stride};
}

void Product::run_on_this_thread() const {
  const Tiling tiling(*this, 1);
  for (std::int64_t tile = 0; tile < tiling.count(); ++tile) tiling.run(tile);
}

void Product::run() const {
  if (std::max(out.rows, 2 * thin_rows) * out.columns * a.columns < 32 * thread_grain) return run_on_this_thread();
  const Tiling tiling(*this, num_threads());
  share_out(tiling.count(), [&](std::int64_t tile) { tiling.run(tile); });
}

}  // namespace halfstep::kernels::cpu
