// Max pooling, a pixel's channels at a time. Taps are held as T, which keeps each loop to one vector type.
#include <algorithm>
#include <vector>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/line.h"
#include "halfstep/kernels/cpu/parallel.h"

namespace halfstep::kernels::cpu {
namespace {

template <class T>
void pool_pixels(const Pooling& job, std::int64_t begin, std::int64_t end) {
  using Pass = Pooling::Pass;
  const std::int64_t channels = job.channels;
  std::vector<T> buffers(3 * channels);
  T* result = buffers.data();
  T* tap_buffer = result + channels;
  T* value_buffer = tap_buffer + channels;
  const Line source(job.pass == Pass::spread ? job.y : job.x, job.dtype);
  const Line destination(job.pass == Pass::spread ? job.x : job.y, job.dtype);
  const Line all_taps(job.taps, job.taps_dtype);

  for (std::int64_t pixel = begin; pixel < end; ++pixel) {
    std::fill_n(result, channels, T(0));
    std::fill_n(tap_buffer, channels, T(-1));
    job.for_each_tap(pixel, [&](std::int64_t tap_index, std::int64_t offset) {
      const auto tap = static_cast<T>(tap_index);
      const T* values = source.from(offset).read(channels, value_buffer);
      if (job.pass == Pass::choose) {
        return vector_for(0, channels, [=](std::int64_t c) {
          const T value = values[c];
          const T best = result[c];
          const T best_tap = tap_buffer[c];
          const bool wins = Pooling::beats(value, best, best_tap < 0);
          result[c] = wins ? value : best;
          tap_buffer[c] = wins ? tap : best_tap;
        });
      }
      const T* taps = all_taps.from(job.pass == Pass::spread ? offset : pixel * channels).read(channels, tap_buffer);
      vector_for(0, channels, [=](std::int64_t c) {
        const T value = values[c];
        result[c] += taps[c] == tap ? value : 0;
      });
    });
    destination.from(pixel * channels).write<T>(channels, result);
    if (job.pass == Pass::choose) all_taps.from(pixel * channels).write<T>(channels, tap_buffer);
  }
}

}  // namespace

void CpuBackend::pool(const Pooling& job) {
  const bool needs_double = job.dtype == float64 || job.height.kernel * job.width.kernel > 1 << 24;
  parallel_for(job.pixels(), ceil_div(thread_grain / 4, job.channels), [&](std::int64_t begin, std::int64_t end) {
    needs_double ? pool_pixels<double>(job, begin, end) : pool_pixels<float>(job, begin, end);
  });
}

}  // namespace halfstep::kernels::cpu
