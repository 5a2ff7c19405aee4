// What all of our kernels share. Blocks have 256 threads, and no kernel adds with atomics, so results are repeatable.
#pragma once

#include <algorithm>
#include <cstdint>

#include "halfstep/kernels/cuda/cuda_backend.h"

namespace halfstep::kernels::cuda {

inline constexpr int block_threads = 256;
inline constexpr int warp_threads = 32;

/// Enough blocks for `items`, but no more than a few waves. Kernels loop for the rest.
inline unsigned blocks_for(const CudaBackend& backend, std::int64_t items) {
  return static_cast<unsigned>(
      std::clamp<std::int64_t>(ceil_div(items, block_threads), 1, 4 * backend.resident_blocks()));
}

/// Whether all of them allow 16-byte accesses.
inline bool are_aligned(std::initializer_list<const void*> pointers) {
  return std::ranges::all_of(pointers, [](const void* p) { return reinterpret_cast<std::uintptr_t>(p) % 16 == 0; });
}

template <class... Parameters, class... Arguments>
void launch(const CudaBackend& backend, void (*kernel)(Parameters...), dim3 grid, dim3 block,
            const Arguments&... arguments) {
  const OnDevice current(backend.index());
  kernel<<<grid, block, 0, backend.stream()>>>(arguments...);
  check(cudaGetLastError(), "to launch a kernel");
}

__device__ inline std::int64_t first_item() { return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline std::int64_t item_stride() { return std::int64_t{gridDim.x} * blockDim.x; }

/// Combines `total` with f(first), f(first + step) and so on, up to `end`. It asks for several values before it uses
/// any, so that their waits for memory overlap.
template <int AtOnce, class T, class Combine, class F>
__device__ T fold_items(T total, Combine combine, std::int64_t first, std::int64_t end, std::int64_t step, const F& f) {
  for (; AtOnce > 1 && first + (AtOnce - 1) * step < end; first += AtOnce * step) {
    T values[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) values[i] = f(first + i * step);
    for (const T value : values) total = combine(total, value);
  }
#pragma unroll 1
  for (; first < end; first += step) total = combine(total, f(first));
  return total;
}

// These combine a value from each thread, and give all of them the result.

/// With fewer `Lanes`, each group of so many neighbours has a result of its own.
template <int Lanes = warp_threads, class Combine, class T>
__device__ T fold_warp(T value, Combine combine) {
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

template <class Combine, class T>
__device__ T fold_block(T value, Combine combine) {
  __shared__ T of_warp[block_threads / warp_threads];
  value = fold_warp(value, combine);
  __syncthreads();  // An earlier fold may still be reading.
  if (threadIdx.x % warp_threads == 0) of_warp[threadIdx.x / warp_threads] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < block_threads / warp_threads; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

/// True in the last of `blocks` to call it, which then sees all that the others wrote. That saves a second launch to
/// combine their parts. The counter is 0 before and after.
__device__ inline bool arrives_last(unsigned* counter, unsigned blocks) {
  __threadfence();
  __syncthreads();
  const bool is_last = __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, blocks - 1) == blocks - 1) != 0;
  __threadfence();
  return is_last;
}

}  // namespace halfstep::kernels::cuda
