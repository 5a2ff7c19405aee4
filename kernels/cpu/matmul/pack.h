// Packing: a block of a matrix, of any layout and floating type, is copied into the order in which a matmul reads it.
#pragma once

#include <algorithm>
#include <cstring>

#include "halfstep/kernels/cpu/matmul/gemm.h"
#include "halfstep/kernels/cpu/simd/lanes.h"

namespace halfstep::kernels::cpu {

inline constexpr std::int64_t longest_packed_side = 256;

/// Rows are too short for the processor to see the next one coming.
inline void prefetch_row(const Matrix& m, std::int64_t row) {
  if (row < m.rows && m.column_stride == 1) m.row(row).prefetch(m.columns);
}

/// Cuts m into panels of Width columns, each dense and by rows. Zeros fill the last one.
template <Isa Set, std::int64_t Width, class T>
void pack(T* out, const Matrix& m) {
  alignas(64) T buffer[Width][longest_packed_side];
  const std::int64_t depth = m.rows;
  const std::int64_t whole = m.columns / Width * Width;
  if (whole < m.columns) std::fill_n(out + whole * depth, Width * depth, T(0));
  if (m.column_stride == 1) {
    for (std::int64_t k = 0; k < depth; ++k) {
      prefetch_row(m, k + 8);
      const T* row = buffer[0];
      read_row<Set>(buffer[0], m.row(k), m.columns);
      for (std::int64_t c = 0; c < whole; c += Width) {
        std::memcpy(out + c * depth + k * Width, row + c, sizeof(T[Width]));
      }
      for (std::int64_t c = whole; c < m.columns; ++c) out[whole * depth + k * Width + c - whole] = row[c];
    }
    return;
  }
  for (std::int64_t first = 0; first < m.columns; first += Width, out += Width * depth) {
    for (std::int64_t c = 0; c < Width; ++c) {
      prefetch_row(m.transposed(), first + c + 4);
      first + c < m.columns ? read_row<Set>(buffer[c], m.transposed().row(first + c), depth)
                            : void(std::fill_n(buffer[c], depth, T(0)));
    }
    HALFSTEP_INDEPENDENT
    for (std::int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 32
      for (std::int64_t c = 0; c < Width; ++c) out[k * Width + c] = buffer[c][k];
    }
  }
}

}  // namespace halfstep::kernels::cpu
