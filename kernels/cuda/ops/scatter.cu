// The gradient of a lookup of whole rows, such as an embedding's. A block finds all the positions that chose one row,
// and adds them in a fixed order.
#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

constexpr int warps = block_threads / warp_threads;
constexpr int lane_columns = 4;
constexpr int block_columns = lane_columns * warp_threads;

/// There is a block for each row or, if positions are fewer, for each position. Then the first to choose a row sums it.
template <class Stored, class T>
__global__ void scatter_rows_kernel(const __grid_constant__ ScatterAdd job) {
  const auto chosen_at = [&](std::int64_t position) { return job.index[position * job.index_stride]; };
  std::int64_t row = blockIdx.x;
  std::int64_t start = 0;
  if (job.length < job.out_size) {
    start = blockIdx.x;
    row = chosen_at(start);
    bool is_taken = !job.fault->admits(Fault::Kind::index, row, job.out_size);
    for (std::int64_t earlier = threadIdx.x; earlier < start; earlier += block_threads) {
      is_taken |= chosen_at(earlier) == row;
    }
    if (__syncthreads_or(is_taken) != 0) return;
  }

  const int lane = static_cast<int>(threadIdx.x) % warp_threads;
  const int warp = static_cast<int>(threadIdx.x) / warp_threads;
  const std::int64_t first_column = std::int64_t{blockIdx.y} * block_columns;
  T sums[lane_columns] = {};
  for (std::int64_t group = start + warp * warp_threads; group < job.length; group += block_threads) {
    for (unsigned found = __ballot_sync(~0U, group + lane < job.length && chosen_at(group + lane) == row); found != 0;
         found &= found - 1) {
      const auto* x = static_cast<const Stored*>(job.x) + (group + __ffs(static_cast<int>(found)) - 1) * job.x_stride;
      for (int i = 0; i < lane_columns; ++i) {
        const std::int64_t column = first_column + i * warp_threads + lane;
        sums[i] += column < job.loops.count ? detail::convert<T>(x[column * job.loops.strides[0][0]]) : 0;
      }
    }
  }

  __shared__ T of_warp[warps][block_columns];
  for (int i = 0; i < lane_columns; ++i) of_warp[warp][i * warp_threads + lane] = sums[i];
  __syncthreads();
  const std::int64_t column = first_column + threadIdx.x;
  if (threadIdx.x >= block_columns || column >= job.loops.count) return;
  T total = 0;
  for (const auto& part : of_warp) total += part[threadIdx.x];
  static_cast<T*>(job.out)[row * job.out_stride + column * job.loops.strides[0][2]] += total;
}

}  // namespace

// Every block reads all the positions, so very many of both are left to the plain job.
bool CudaBackend::scatter_rows(const ScatterAdd& job) {
  const std::int64_t rows = std::min(job.length, job.out_size);
  const std::int64_t tiles = ceil_div(job.loops.count, block_columns);
  if (job.loops.rank != 1 || job.loops.strides[0][1] != 0 || job.length < warp_threads) return false;
  if (job.out_dtype == int64 || rows == 0 || rows > 1 << 20 || tiles > 65535) return false;
  detail::visit_floating(job.x_dtype, [&]<class Stored>(Stored /*stored*/) {
    launch(*this, scatter_rows_kernel<Stored, detail::Wide<Stored>>, dim3(rows, tiles), block_threads, job);
  });
  return true;
}

}  // namespace halfstep::kernels::cuda
