#include "halfstep/kernels/cpu/matmul/in_place.h"

#include "halfstep/kernels/cpu/matmul/micro_kernel.h"

namespace halfstep::kernels::cpu {
namespace {

/// So many rows of a panel of b stay in the nearest cache.
constexpr std::int64_t panel_depth = 96;

/// As many strips of `Rows` as fit, and shorter ones for the rest. The sums stay in registers.
template <class T, Isa Set, int Rows, int Vectors>
void multiply_strips(const Matmul& p, std::int64_t top) {
  using Kernel = MicroKernel<T, Set, Rows, Vectors>;
  const std::int64_t row_stride = p.a.row_stride;
  for (; top + Rows <= p.out.rows; top += Rows) {
    const T* a = static_cast<const T*>(p.a.data) + top * row_stride;
    const T* b = static_cast<const T*>(p.b.data);
    typename Kernel::Vector held[Rows][Vectors] = {};
    for (std::int64_t k = 0; k < p.a.columns; ++k, a += p.a.column_stride, b += p.b.row_stride) {
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) held[r][v] += a[r * row_stride] * Kernel::vector_at(b + v * Kernel::lanes);
      }
    }
    const auto factor = static_cast<T>(p.factor);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        auto& sum = Kernel::vector_at(static_cast<T*>(p.out.data) + (top + r) * p.out.row_stride + v * Kernel::lanes);
        sum = p.accumulate ? sum + factor * held[r][v] : factor * held[r][v];
      }
    }
  }
  if constexpr (Rows > 1) multiply_strips<T, Set, Rows == 6 ? 4 : Rows / 2, Vectors>(p, top);
}

/// Likewise, panels of `Vectors`.
template <class T, Isa Set, int Vectors>
void multiply_panels(const Matmul& p, std::int64_t left) {
  using Kernel = MicroKernel<T, Set, 1, Vectors>;
  for (; left + Kernel::columns - Kernel::lanes < p.out.columns; left += Kernel::columns) {
    const Matmul panel = p.block(0, left, p.out.rows, Kernel::columns);
    for (std::int64_t k = 0; k < p.a.columns; k += panel_depth) {
      const Matmul terms{panel.out, panel.a.block(0, k, p.out.rows, panel_depth),
                         panel.b.block(k, 0, panel_depth, Kernel::columns), p.accumulate || k > 0, p.factor};
      compiled_for<Set>([terms](auto /*set*/) { multiply_strips<T, Set, 6, Vectors>(terms, 0); });
    }
  }
  if constexpr (Vectors > 1) multiply_panels<T, Set, Vectors / 2>(p, left);
}

}  // namespace

void multiply_in_place(const Matmul& matmul) {
  if (matmul.out.dtype == float64) return matmul.run_on_this_thread();
  if (isa() == Isa::avx512) return multiply_panels<float, Isa::avx512, 4>(matmul, 0);
  isa() == Isa::avx2 ? multiply_panels<float, Isa::avx2, 2>(matmul, 0)
                     : multiply_panels<float, Isa::portable, 2>(matmul, 0);
}

}  // namespace halfstep::kernels::cpu
