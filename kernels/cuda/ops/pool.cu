#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

using detail::convert;

template <class Stored, int Width>
struct alignas(std::min<std::size_t>(Width * sizeof(Stored), 16)) Channels {
  Stored of[Width];
};

/// A thread for `Width` channels of each pixel that the pass writes.
template <class Stored, class Tap, int Width>
__global__ void pool_kernel(const __grid_constant__ Pooling job) {
  using T = detail::Wide<Stored>;
  using Pass = Pooling::Pass;
  using Values = Channels<Stored, Width>;
  const auto* source = static_cast<const Values*>(job.pass == Pass::spread ? job.y : job.x);
  auto* taps = static_cast<Channels<Tap, Width>*>(job.taps);
  const std::int64_t groups = job.channels / Width;
  for (std::int64_t i = first_item(); i < job.pixels() * groups; i += item_stride()) {
    const std::int64_t pixel = i / groups;
    T results[Width] = {};
    Channels<Tap, Width> best{};
    bool is_first = true;
    job.for_each_tap(pixel, [&](std::int64_t tap, std::int64_t offset) {
      const std::int64_t other = offset / Width + i - pixel * groups;
      const Values values = source[other];
      if (job.pass != Pass::choose) best = taps[job.pass == Pass::spread ? other : i];
      for (int w = 0; w < Width; ++w) {
        const T value = convert<T>(values.of[w]);
        if (job.pass != Pass::choose) {
          results[w] += best.of[w] == static_cast<Tap>(tap) ? value : 0;
        } else if (Pooling::beats(value, results[w], is_first)) {
          results[w] = value;
          best.of[w] = static_cast<Tap>(tap);
        }
      }
      is_first = false;
    });
    Values out;
    for (int w = 0; w < Width; ++w) out.of[w] = convert<Stored>(results[w]);
    static_cast<Values*>(job.pass == Pass::spread ? job.x : job.y)[i] = out;
    if (job.pass == Pass::choose) taps[i] = best;
  }
}

}  // namespace

void CudaBackend::pool(const Pooling& job) {
  detail::visit_floating(job.dtype, [&]<class Stored>(Stored /*stored*/) {
    const std::int64_t size = job.pixels() * job.channels;
    if (job.taps_dtype != uint8) {
      launch(*this, pool_kernel<Stored, std::int64_t, 1>, blocks_for(*this, size), block_threads, job);
    } else if (job.channels % 8 == 0 && are_aligned({job.x, job.y, job.taps})) {
      launch(*this, pool_kernel<Stored, std::uint8_t, 8>, blocks_for(*this, size / 8), block_threads, job);
    } else {
      launch(*this, pool_kernel<Stored, std::uint8_t, 1>, blocks_for(*this, size), block_threads, job);
    }
  });
}

}  // namespace halfstep::kernels::cuda
