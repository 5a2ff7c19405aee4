// A block is a tile of outputs by lanes, turned so that neighbouring threads read neighbouring memory. A long reduction
// with few outputs is also split over blocks, and the last to finish combines their parts.
#include <bit>

#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

template <class T>
struct Reduction {
  ReductionLoops loops;
  const void* x;
  DType x_dtype;
  void* out;
  DType out_dtype;
  T identity;
  T divisor;

  int lanes = 1;  ///< Threads to an output.
  bool lanes_are_adjacent = false;
  volatile T* parts = nullptr;  ///< (gridDim.y, outputs), if it is split.
  unsigned* arrivals = nullptr;
};

template <class Combine, class T>
__global__ void reduce_kernel(const __grid_constant__ Reduction<T> job) {
  __shared__ T totals[block_threads];
  const int thread = static_cast<int>(threadIdx.x);
  const int tile = block_threads / job.lanes;
  const int lane = job.lanes_are_adjacent ? thread % job.lanes : thread / tile;
  const int lane_stride = job.lanes_are_adjacent ? 1 : tile;
  const std::int64_t output =
      std::int64_t{blockIdx.x} * tile + (job.lanes_are_adjacent ? thread / job.lanes : thread % tile);
  const bool is_real = output < job.loops.kept.count;
  const LoopNest::Offsets start = job.loops.kept.locate(is_real ? output : 0);

  T total = job.identity;
  const LoopNest& reduced = job.loops.reduced;
  const std::int64_t first = std::int64_t{blockIdx.y} * job.lanes + lane;
  const std::int64_t end = is_real ? reduced.count : 0;
  const std::int64_t step = std::int64_t{gridDim.y} * job.lanes;
  if (std::is_same_v<T, double> && job.x_dtype == DType::float32 && reduced.rank == 1) {
    const float* x = static_cast<const float*>(job.x) + start.of[0];
    total = fold_items<4>(total, Combine(), first, end, step,
                          [&](std::int64_t at) { return static_cast<T>(x[at * reduced.strides[0][0]]); });
  } else {
    total = fold_items<1>(total, Combine(), first, end, step, [&](std::int64_t at) {
      return detail::load<T>(job.x, job.x_dtype, start.of[0] + reduced.locate(at).of[0]);
    });
  }
  const auto fold_lanes = [&] {
    for (int half = job.lanes / 2; half > 0; half /= 2) {
      if (lane >= half && lane < 2 * half) totals[thread] = total;
      __syncthreads();
      if (lane < half) total = Combine()(total, totals[thread + half * lane_stride]);
    }
  };
  fold_lanes();
  if (gridDim.y > 1) {
    if (is_real && lane == 0) job.parts[blockIdx.y * job.loops.kept.count + output] = total;
    if (!arrives_last(job.arrivals + blockIdx.x, gridDim.y)) return;
    total = fold_items<4>(job.identity, Combine(), lane, is_real ? gridDim.y : 0, job.lanes,
                          [&](std::int64_t part) { return T(job.parts[part * job.loops.kept.count + output]); });
    fold_lanes();
  }
  if (is_real && lane == 0) detail::store(job.out, job.out_dtype, start.of[1], total / job.divisor);
}

int power_of_two_for(std::int64_t count, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::clamp<std::int64_t>(count, 1, most))));
}

template <class Combine, class T>
void launch_reduction(const CudaBackend& backend, Reduction<T> job) {
  const std::int64_t outputs = job.loops.kept.count;
  const std::int64_t length = job.loops.reduced.count;
  job.lanes_are_adjacent = job.loops.reduces_innermost();
  job.lanes = power_of_two_for(
      length / 4, job.lanes_are_adjacent ? block_threads : block_threads / power_of_two_for(outputs, warp_threads));
  const std::int64_t blocks = ceil_div(outputs, block_threads / job.lanes);
  const std::int64_t splits =
      std::max<std::int64_t>(std::min(length / (8 * job.lanes), backend.resident_blocks() / blocks), 1);
  const std::shared_ptr<void> parts = backend.scratch(splits > 1 ? splits * outputs * sizeof(T) : 0);
  job.parts = static_cast<T*>(parts.get());
  job.arrivals = backend.arrivals();
  launch(backend, reduce_kernel<Combine, T>, dim3(blocks, splits), block_threads, job);
}

}  // namespace

void CudaBackend::reduce(Reducer reducer, const View& out, const View& x, double divisor) {
  visit_reducer(reducer, x.dtype, [&](auto combine, auto identity) {
    using T = decltype(identity);
    const Reduction<T> job{ReductionLoops(out, x), x.data, x.dtype, out.data, out.dtype, identity,
                           static_cast<T>(divisor)};
    launch_reduction<decltype(combine)>(*this, job);
  });
}

}  // namespace halfstep::kernels::cuda
