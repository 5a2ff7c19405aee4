// Matmuls on tensor cores, within a warp. `mma.sync` multiplies 16 by 16 values of 16 bits with 16 by 8, and adds the
// products to 16 by 8 FP32 sums. All three are spread over the warp's registers. Of the sums, a lane has two
// neighbouring columns, 2 (lane % 4), in each of two rows, lane / 4 and 8 more. Two such results side by side lie just
// as a left operand must, so the result of one matmul goes into the next without leaving the registers.
#pragma once

#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {

inline constexpr int warp_rows = 16;

__device__ inline int lane() { return static_cast<int>(threadIdx.x) % warp_threads; }

/// 16 by `Columns` FP32 values.
template <int Columns>
struct Sums {
  /// Calls `visitor(value, half, column)` for this lane's, where `half` says which of its two rows.
  template <class Visitor>
  __device__ void for_each(const Visitor& visitor) {
#pragma unroll
    for (int slot = 0; slot < size; ++slot) visitor(values[slot], half_of(slot), column_of(slot));
  }

  __device__ static int row_of(int half) { return lane() / 4 + 8 * half; }
  __device__ static int half_of(int slot) { return slot / 2 % 2; }
  __device__ static int column_of(int slot) { return slot / 4 * 8 + lane() % 4 * 2 + slot % 2; }

  static constexpr int size = Columns / 2;
  float values[size] = {};
};

/// 16 by `Columns` values of 16 bits, two to a register.
template <int Columns>
struct Operand {
  std::uint32_t pairs[Columns / 4];
};

/// A row in shared memory. The padding puts the eight that `ldmatrix` reads at once into different banks.
template <class Stored, int Depth>
struct alignas(16) SharedRow {
  Stored values[Depth + 8];
};

/// Loads four 8 by 8 matrices. Each lane gives the address of one of their 32 rows.
template <bool Transposed>
__device__ void load_matrices(std::uint32_t* to, const void* row) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(row));
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

/// Older cards lack it. `has_tensor_cores` keeps them from the kernels that call it.
template <class Stored>
__device__ void mma([[maybe_unused]] float* sums, [[maybe_unused]] const std::uint32_t* a,
                    [[maybe_unused]] const std::uint32_t* b) {
#if __CUDA_ARCH__ >= 800
#define HALFSTEP_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<Stored, detail::Half>) {
    HALFSTEP_MMA("f16");
  } else {
    HALFSTEP_MMA("bf16");
  }
#undef HALFSTEP_MMA
#endif
}

/// It is the code that the driver has loaded that counts, which on a new card may have been compiled for an old one.
template <class Kernel>
bool has_tensor_cores(Kernel* kernel) {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess && attributes.ptxVersion >= 80;
}

template <class Stored, int Depth>
__device__ Operand<Depth> load_operand(const SharedRow<Stored, Depth>* rows) {
  Operand<Depth> operand;
#pragma unroll
  for (int k = 0; k < Depth / 16; ++k) {
    load_matrices<false>(operand.pairs + 4 * k, rows[lane() % 16].values + 16 * k + lane() / 16 * 8);
  }
  return operand;
}

/// Rounds `sums`, and leaves in them what the rounding has lost.
template <class Stored, int Columns>
__device__ Operand<Columns> take_rounded(Sums<Columns>& sums) {
  Operand<Columns> operand;
#pragma unroll
  for (int i = 0; i < Columns / 4; ++i) {
    const Stored low = Stored::round(sums.values[2 * i]);
    const Stored high = Stored::round(sums.values[2 * i + 1]);
    operand.pairs[i] = low.bits | std::uint32_t{high.bits} << 16;
    sums.values[2 * i] -= low.widen();
    sums.values[2 * i + 1] -= high.widen();
  }
  return operand;
}

/// sums += a b', where b has a row for each of the columns.
template <class Stored, int Depth, int Columns>
__device__ void add_dots(Sums<Columns>& sums, const Operand<Depth>& a, const SharedRow<Stored, Depth>* b) {
#pragma unroll
  for (int k = 0; k < Depth / 16; ++k) {
#pragma unroll
    for (int n = 0; n < Columns / 16; ++n) {
      std::uint32_t right[4];
      load_matrices<false>(right, b[16 * n + lane() / 16 * 8 + lane() % 8].values + 16 * k + lane() / 8 % 2 * 8);
      mma<Stored>(sums.values + 8 * n, a.pairs + 4 * k, right);
      mma<Stored>(sums.values + 8 * n + 4, a.pairs + 4 * k, right + 2);
    }
  }
}

/// Two values, with some finite one in place of an infinity or a NaN.
template <class Stored>
__device__ std::uint32_t made_finite(std::uint32_t pair) {
  constexpr std::uint32_t one = std::is_same_v<Stored, detail::Half> ? 0x04000400 : 0x00800080;  // Of each exponent.
  const std::uint32_t carries = ((pair & (0x80008000 - one)) + one) & 0x80008000;
  return pair & ~(carries >> 1);
}

/// sums += a b. An op rounds only its result, so a goes in as a sum of 16-bit `Terms`. Only the first meets b's
/// infinities, which a later term of zero or of the other sign would turn into NaN.
template <int Terms = 2, class Stored, int Depth, int Rows>
__device__ void add_product(Sums<Depth>& sums, Sums<Rows> a, const SharedRow<Stored, Depth>* b) {
  Operand<Rows> terms[Terms];
  for (Operand<Rows>& term : terms) term = take_rounded<Stored>(a);
#pragma unroll
  for (int k = 0; k < Rows / 16; ++k) {
#pragma unroll
    for (int n = 0; n < Depth / 16; ++n) {
      std::uint32_t right[4];
      load_matrices<true>(right, b[16 * k + lane() % 16].values + 16 * n + lane() / 16 * 8);
#pragma unroll
      for (int term = 0; term < Terms; ++term) {
        for (int i = 0; term == 1 && i < 4; ++i) right[i] = made_finite<Stored>(right[i]);
        mma<Stored>(sums.values + 8 * n, terms[term].pairs + 4 * k, right);
        mma<Stored>(sums.values + 8 * n + 4, terms[term].pairs + 4 * k, right + 2);
      }
    }
  }
}

}  // namespace halfstep::kernels::cuda
