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

template <class... Parameters, class... Arguments>
void launch(const CudaBackend& backend, void (*kernel)(Parameters...), dim3 grid, dim3 block,
            const Arguments&... arguments) {
  const OnDevice current(backend.index());
  kernel<<<grid, block, 0, backend.stream()>>>(arguments...);
  check(cudaGetLastError(), "to launch a kernel");
}

__device__ inline std::int64_t first_item() { return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline std::int64_t item_stride() { return std::int64_t{gridDim.x} * blockDim.x; }

// These combine a value from each thread, and give all of them the result.

template <class Combine, class T>
__device__ T fold_warp(T value, Combine combine) {
  for (int distance = warp_threads / 2; distance > 0; distance /= 2) {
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
