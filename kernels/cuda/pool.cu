#include "halfstep/kernels/cuda/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

using detail::convert;

/// A thread for each element that the pass writes.
template <class Stored>
__global__ void pool_kernel(const Pooling job) {
  using T = detail::Wide<Stored>;
  using Pass = Pooling::Pass;
  const auto* source = static_cast<const Stored*>(job.pass == Pass::spread ? job.y : job.x);
  auto* destination = static_cast<Stored*>(job.pass == Pass::spread ? job.x : job.y);
  for (std::int64_t i = first_item(); i < job.pixels() * job.channels; i += item_stride()) {
    const std::int64_t c = i % job.channels;
    T result = 0;
    std::int64_t best_tap = -1;
    job.for_each_tap(i / job.channels, [&](std::int64_t tap, std::int64_t offset) {
      const T value = convert<T>(source[offset + c]);
      if (job.pass != Pass::choose) {
        if (detail::load<std::int64_t>(job.taps, job.taps_dtype, job.pass == Pass::spread ? offset + c : i) == tap) {
          result += value;
        }
      } else if (Pooling::beats(value, result, best_tap < 0)) {
        result = value;
        best_tap = tap;
      }
    });
    destination[i] = convert<Stored>(result);
    if (job.pass == Pass::choose) detail::store(job.taps, job.taps_dtype, i, best_tap);
  }
}

}  // namespace

void CudaBackend::pool(const Pooling& job) {
  detail::visit_floating(job.dtype, [&](auto stored) {
    launch(*this, pool_kernel<decltype(stored)>, blocks_for(*this, job.pixels() * job.channels), block_threads, job);
  });
}

}  // namespace halfstep::kernels::cuda
