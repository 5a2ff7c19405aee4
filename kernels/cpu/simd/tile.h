// A few short lines of an array, brought into one dense run and back. Kernels then run at full speed on narrow slices,
// broadcast rows and transposed operands.
#pragma once

#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu {

/// The side of a square tile that fills one run.
inline constexpr std::int64_t tile_side = 32;

struct Tile {
  /// By rows: in place if they already lie so, else in `buffer`.
  template <class T>
  const T* read(T* buffer) const;

  /// Where to compute values that `write` is then given.
  template <class T>
  T* target(T* buffer) const {
    return is_one_run() ? first_row.target(buffer) : buffer;
  }

  template <class T>
  void write(const T* values) const;

  bool is_one_run() const { return rows == 1 || row_stride == columns * first_row.stride(); }

  StridedRun first_row;
  std::int64_t row_stride;
  std::int64_t rows;
  std::int64_t columns;
};

}  // namespace halfstep::kernels::cpu
