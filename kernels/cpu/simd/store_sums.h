// The last step of the products with signs and with zeros, whose sums may lie otherwise than the result does.
#pragma once

#include "halfstep/kernels/cpu/matmul/micro_kernel.h"
#include "halfstep/kernels/cpu/matmul/pack.h"

namespace halfstep::kernels::cpu {

/// Scales, accumulates and rounds as `p` asks. `sums` is FP32, and its memory goes on to a multiple of 16 each way.
template <Isa Set>
void store_sums(const Matmul& p, const Matrix& sums) {
  using Vectors = MicroKernel<float, Set, 1, 1>;
  constexpr std::int64_t side = pixel_lanes;
  constexpr std::int64_t width = 16;
  const bool by_rows = p.out.column_stride == 1;
  const Matrix to = by_rows ? p.out : p.out.transposed();
  const Matrix from = by_rows ? sums : sums.transposed();
  const bool transposes = from.column_stride != 1;
  const auto factor = static_cast<float>(p.factor);
  alignas(64) float panels[side * side];
  for (std::int64_t top = 0; top < to.rows; top += side) {
    for (std::int64_t left = 0; left < to.columns; left += side) {
      const Matrix square = to.block(top, left, side, side);
      const Matrix own = from.block(top, left, side, side);
      if (transposes) pack<Set, width>(panels, own);
      for (std::int64_t r = 0; r < square.rows; ++r) {
        square.row(r).from(side).prefetch(side);
        alignas(64) float row[side];
        if (p.accumulate) read_lanes<Set>(row, square.row(r), square.columns);
        for (std::int64_t first = 0; first < square.columns; first += width) {
          const float* piece =
              transposes ? panels + first * own.rows + r * width : static_cast<float*>(own.row(r).data()) + first;
          for (std::int64_t c = 0; c < width; c += Vectors::lanes) {
            auto& value = Vectors::vector_at(row + first + c);
            const auto sum = factor * Vectors::vector_at(piece + c);
            value = p.accumulate ? value + sum : sum;
          }
        }
        write_lanes<Set>(square.row(r), row, square.columns);
      }
    }
  }
}

}  // namespace halfstep::kernels::cpu
