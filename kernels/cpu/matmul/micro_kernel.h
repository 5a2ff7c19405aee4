// The innermost loop of every matmul: a few rows of sums that stay in vector registers.
#pragma once

#include <cstdint>

#include "halfstep/kernels/cpu/parallel.h"

namespace halfstep::kernels::cpu {

/// `Rows` rows of results, each of `Vectors` vectors.
template <class T, Isa Set, int Rows, int Vectors>
struct MicroKernel {
  static constexpr int vector_bytes = Set == Isa::avx512 ? 64 : (Set == Isa::avx2 ? 32 : 16);
  using Vector [[gnu::vector_size(vector_bytes), gnu::aligned(sizeof(T)), gnu::may_alias]] = T;
  static constexpr std::int64_t lanes = vector_bytes / sizeof(T);
  static constexpr std::int64_t columns = Vectors * lanes;

  static Vector& vector_at(const T* place) { return *reinterpret_cast<Vector*>(const_cast<T*>(place)); }

  /// sums (+)= a b. Element (r, k) of a is at r RowStride + k DepthStride, and row k of b at k PanelStride. Meanwhile
  /// `depth` cache lines are fetched from `ahead`, if that is given.
  template <std::int64_t RowStride, std::int64_t DepthStride, std::int64_t PanelStride = columns,
            class Ahead = std::nullptr_t>
  static void multiply(const T* a, const T* b, std::int64_t depth, T* sums, std::int64_t stride, bool add,
                       Ahead ahead = nullptr) {
    Vector held[Rows][Vectors] = {};
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      for (int v = 0; v < Vectors; ++v) __builtin_prefetch(sums + r * stride + (v + 1) * lanes - 1);
    }
#pragma GCC unroll 4
    for (std::int64_t k = 0; k < depth; ++k, a += DepthStride, b += PanelStride) {
      if constexpr (std::is_pointer_v<Ahead>) __builtin_prefetch(ahead + k * (64 / sizeof(T)), 0, 2);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) held[r][v] += a[r * RowStride] * vector_at(b + v * lanes);
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r, sums += stride) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        vector_at(sums + v * lanes) = add ? vector_at(sums + v * lanes) + held[r][v] : held[r][v];
      }
    }
  }
};

}  // namespace halfstep::kernels::cpu
