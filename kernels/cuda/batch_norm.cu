// The three steps of shared/batch_norm.h, a kernel for each. A block is 32 channels by 8 rows, so a warp reads
// neighbours.
#include "halfstep/kernels/cuda/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

using detail::convert;

constexpr int block_rows = block_threads / warp_threads;
/// Rows that a thread sums in T before it adds them to its total in double.
constexpr int short_run = 32;

__device__ std::int64_t my_channel() { return std::int64_t{blockIdx.x} * warp_threads + threadIdx.x; }
__device__ std::int64_t first_row() { return std::int64_t{blockIdx.y} * block_rows + threadIdx.y; }
__device__ std::int64_t row_stride() { return std::int64_t{gridDim.y} * block_rows; }

template <class Pass, class Stored, class T = detail::Wide<Stored>>
__device__ T input(const BatchNorm& job, int which, std::int64_t at) {
  return which < Pass::inputs ? convert<T>(static_cast<const Stored*>(job.inputs[which])[at]) : T(0);
}

/// `parts` is (gridDim.y, sums, C).
template <class Pass, class Stored>
__global__ void batch_norm_sums(const BatchNorm job, double* parts) {
  using T = detail::Wide<Stored>;
  __shared__ double totals[Pass::sums][block_rows][warp_threads];
  const std::int64_t c = my_channel();
  const bool is_real = c < job.channels;
  const T centre = is_real ? Pass::centre(job, c) : T(0);
  double mine[Pass::sums] = {};
  for (std::int64_t row = first_row(); is_real && row < job.rows;) {
    T run[Pass::sums] = {};
    for (int i = 0; i < short_run && row < job.rows; ++i, row += row_stride()) {
      const std::int64_t at = row * job.channels + c;
      const T d = input<Pass, Stored>(job, 0, at) - centre;
      const T g = input<Pass, Stored>(job, 1, at);
      const T u = input<Pass, Stored>(job, 2, at);
      for (int k = 0; k < Pass::sums; ++k) run[k] += Pass::term(k, d, g, u);
    }
    for (int k = 0; k < Pass::sums; ++k) mine[k] += run[k];
  }
  for (int k = 0; k < Pass::sums; ++k) totals[k][threadIdx.y][threadIdx.x] = mine[k];
  __syncthreads();
  if (!is_real || threadIdx.y >= Pass::sums) return;
  double total = 0;
  for (int row = 0; row < block_rows; ++row) total += totals[threadIdx.y][row][threadIdx.x];
  parts[(std::int64_t{blockIdx.y} * Pass::sums + threadIdx.y) * job.channels + c] = total;
}

/// A warp for each channel.
template <class Pass, class T>
__global__ void batch_norm_solve(const BatchNorm job, const double* parts, std::int64_t part_count, T* table) {
  const std::int64_t c = std::int64_t{blockIdx.x} * block_rows + threadIdx.y;
  if (c >= job.channels) return;
  double totals[Pass::sums] = {};
  for (int k = 0; k < Pass::sums; ++k) {
    for (std::int64_t part = threadIdx.x; part < part_count; part += warp_threads) {
      totals[k] += parts[(part * Pass::sums + k) * job.channels + c];
    }
    totals[k] = fold_warp(totals[k], formula::Add());
  }
  if (threadIdx.x == 0) Pass::solve(job, c, totals, table);
}

template <class Pass, class Stored>
__global__ void batch_norm_combine(const BatchNorm job, const detail::Wide<Stored>* table) {
  using T = detail::Wide<Stored>;
  const std::int64_t c = my_channel();
  if (c >= job.channels) return;
  const T mean = static_cast<const T*>(job.mean)[c];
  T column[Pass::coefficients];
  for (int k = 0; k < Pass::coefficients; ++k) column[k] = table[k * job.channels + c];
  for (std::int64_t row = first_row(); row < job.rows; row += row_stride()) {
    const std::int64_t at = row * job.channels + c;
    const T d = input<Pass, Stored>(job, 0, at) - mean;
    const T g = input<Pass, Stored>(job, 1, at);
    const T u = input<Pass, Stored>(job, 2, at);
    for (int j = 0; j < Pass::outputs; ++j) {
      static_cast<Stored*>(job.outputs[j])[at] = convert<Stored>(Pass::combine(j, column, 1, d, g, u));
    }
  }
}

__global__ void track_kernel(const RunningStatistics job) {
  bool is_finite = true;
  for (std::int64_t c = threadIdx.x; c < job.channels; c += blockDim.x) is_finite = is_finite && job.is_finite(c);
  if (__syncthreads_and(is_finite) == 0) return;
  for (std::int64_t c = threadIdx.x; c < job.channels; c += blockDim.x) job.update(c);
}

}  // namespace

void CudaBackend::batch_norm(const BatchNorm& job) {
  const std::int64_t columns = ceil_div(job.channels, warp_threads);
  const dim3 grid(columns, std::min(ceil_div(job.rows, 8 * block_rows), ceil_div(resident_blocks(), columns)));
  const dim3 block(warp_threads, block_rows);
  const std::int64_t part_count = job.training || job.order > 0 ? grid.y : 0;
  visit_pass(job, [&](auto pass, auto stored) {
    using Pass = decltype(pass);
    using Stored = decltype(stored);
    using T = detail::Wide<Stored>;
    const std::int64_t part_values = part_count * Pass::sums * job.channels;
    const std::shared_ptr<void> memory =
        scratch_(part_values * sizeof(double) + Pass::coefficients * job.channels * sizeof(T));
    auto* parts = static_cast<double*>(memory.get());
    auto* table = reinterpret_cast<T*>(parts + part_values);
    if (part_count > 0) launch(*this, batch_norm_sums<Pass, Stored>, grid, block, job, parts);
    launch(*this, batch_norm_solve<Pass, T>, ceil_div(job.channels, block_rows), block, job, parts, part_count, table);
    launch(*this, batch_norm_combine<Pass, Stored>, grid, block, job, table);
  });
}

void CudaBackend::track(const RunningStatistics& job) { launch(*this, track_kernel, 1, block_threads, job); }

}  // namespace halfstep::kernels::cuda
