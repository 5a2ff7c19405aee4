// Matmuls in FP32 and FP64, and in the 16-bit types that the processor lacks.
//
// A library would need whole FP32 copies of 16-bit operands. Here they are widened as they are packed for the cache,
// which every fast matmul does anyway. A product of 16-bit values is exact in FP32, so the result is a tensor core's:
// FP32 sums and one rounding. The order of a sum never depends on the number of threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu {

struct Matrix {
  void* data;
  DType dtype;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride = 1;

  StridedRun row(std::int64_t r) const { return StridedRun(data, dtype, column_stride).from(r * row_stride); }
  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  /// Up to `height` by `width` elements, from (top, left).
  Matrix block(std::int64_t top, std::int64_t left, std::int64_t height, std::int64_t width) const {
    return {row(top).from(left * column_stride).data(),
            dtype,
            std::min(height, rows - top),
            std::min(width, columns - left),
            row_stride,
            column_stride};
  }
};

/// out = factor a b, plus what `out` holds if `accumulate`. It is computed in FP64 if `out` is, and otherwise in FP32.
struct Matmul {
  Matrix out;
  Matrix a;
  Matrix b;
  bool accumulate = false;
  double factor = 1;

  /// The same sums, with b on the left.
  Matmul transposed() const { return {out.transposed(), b.transposed(), a.transposed(), accumulate, factor}; }

  /// What makes a block of `out`.
  Matmul block(std::int64_t top, std::int64_t left, std::int64_t height, std::int64_t width) const {
    return {out.block(top, left, height, width), a.block(top, 0, height, a.columns), b.block(0, left, b.rows, width),
            accumulate, factor};
  }

  void run_on_this_thread() const;
  void run() const;
};

}  // namespace halfstep::kernels::cpu
