// A product reads its operands in short rows, far apart, so the processor cannot see the next one coming. Asking for a
// whole block at once helps little, since only a few requests can be under way. So the loop that does the arithmetic
// asks for a few cache lines at a time, of the block that is wanted next.
#pragma once

#include <cstddef>
#include <cstdint>

#include "halfstep/kernels/cpu/matmul/gemm.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels::cpu {

/// A line that is fetched for reading may stay shared with another core. A store must then wait for that core to give
/// it up.
enum class Intent : std::uint8_t { read, write };

class Prefetcher {
 public:
  /// One with nothing to fetch.
  Prefetcher() = default;

  /// The block may be empty, as is one that starts beyond the end of its matrix.
  explicit Prefetcher(const Matrix& block) {
    const Matrix m = block.column_stride == 1 ? block : block.transposed();
    if (m.column_stride != 1 || m.rows <= 0 || m.columns <= 0) return;
    row_ = static_cast<const std::byte*>(m.data);
    stride_ = m.row_stride * size_of(m.dtype);
    width_ = m.columns * size_of(m.dtype);
    lines_left_ = m.rows * ceil_div(width_, 64);
  }

  /// Asks for the next lines, if any are left, to be brought into the second cache. A mask takes the place of a branch
  /// at the end of a row, which the processor would often guess wrong.
  template <Intent Aim = Intent::read>
  void fetch(std::int64_t lines) {
    if (lines_left_ <= 0) return;
    lines_left_ -= lines;
    for (std::int64_t i = 0; i < lines; ++i) {
      __builtin_prefetch(row_ + at_, Aim == Intent::write ? 1 : 0, 2);
      const std::int64_t goes_on = -std::int64_t{at_ + 64 < width_};
      at_ = (at_ + 64) & goes_on;
      row_ += stride_ & ~goes_on;
    }
  }

 private:
  const std::byte* row_ = nullptr;
  // These three count bytes.
  std::int64_t at_ = 0;
  std::int64_t width_ = 0;
  std::int64_t stride_ = 0;
  std::int64_t lines_left_ = 0;
};

}  // namespace halfstep::kernels::cpu
