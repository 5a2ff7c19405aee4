// Max pooling, a few channels of a pixel at a time. Taps are held as T, which keeps each loop to one vector type.
#include <algorithm>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/simd/lanes.h"

namespace halfstep::kernels::cpu {
namespace {

template <class T, Isa Set>
class PixelPooler {
 public:
  /// `count` channels from `first` on.
  PixelPooler(const Pooling& job, std::int64_t first, std::int64_t count)
      : job_(job), first_(first), count_(count), has_byte_taps_(count == pixel_lanes && job.taps_dtype == uint8) {
    for (std::int64_t c = 0; c < pixel_lanes; ++c) {
      result_[c] = 0;
      taps_[c] = -1;
    }
  }

  /// Takes in the pixel at `offset` of the tensor that is read.
  void add(T tap, std::int64_t offset, std::int64_t own_offset) {
    const bool spreads = job_.pass == Pooling::Pass::spread;
    alignas(64) T values[pixel_lanes];
    read_lanes<Set>(values, StridedRun(spreads ? job_.y : job_.x, job_.dtype).from(offset + first_), count_);
    if (job_.pass == Pooling::Pass::choose) {
      // Choices made in place would become masked stores, each behind a branch that is hard to guess.
      alignas(64) T chosen[2][pixel_lanes];
      for (std::int64_t c = 0; c < pixel_lanes; ++c) {
        const T value = values[c];
        const T best = result_[c];
        const T best_tap = taps_[c];
        const bool wins = Pooling::beats(value, best, best_tap < 0);
        chosen[0][c] = wins ? value : best;
        chosen[1][c] = wins ? tap : best_tap;
      }
      convert_lanes<Set>(result_, chosen[0]);
      return convert_lanes<Set>(taps_, chosen[1]);
    }
    const StridedRun taps = taps_at(spreads ? offset : own_offset);
    has_byte_taps_ ? convert_lanes<Set>(taps_, static_cast<std::uint8_t*>(taps.data()))
                   : read_some_lanes(taps_, taps, count_);
    for (std::int64_t c = 0; c < pixel_lanes; ++c) {
      const T value = values[c];
      result_[c] += taps_[c] == tap ? value : 0;
    }
  }

  void write(std::int64_t offset) const {
    void* written = job_.pass == Pooling::Pass::spread ? job_.x : job_.y;
    write_lanes<Set>(StridedRun(written, job_.dtype).from(offset + first_), result_, count_);
    if (job_.pass != Pooling::Pass::choose) return;
    if (!has_byte_taps_) return write_some_lanes(taps_at(offset), taps_, count_);
    auto* bytes = static_cast<std::uint8_t*>(taps_at(offset).data());
    HALFSTEP_INDEPENDENT
    for (std::int64_t c = 0; c < pixel_lanes; ++c) bytes[c] = static_cast<std::uint8_t>(static_cast<int>(taps_[c]));
  }

 private:
  StridedRun taps_at(std::int64_t offset) const { return StridedRun(job_.taps, job_.taps_dtype).from(offset + first_); }

  alignas(64) T result_[pixel_lanes];
  alignas(64) T taps_[pixel_lanes];
  const Pooling& job_;
  std::int64_t first_;
  std::int64_t count_;
  bool has_byte_taps_;
};

template <class T>
void pool_pixels(const Pooling& job, std::int64_t begin, std::int64_t end) {
  with_isa([=](auto set) {
    for (std::int64_t pixel = begin; pixel < end; ++pixel) {
      for (std::int64_t first = 0; first < job.channels; first += pixel_lanes) {
        PixelPooler<T, set> pooler(job, first, std::min(pixel_lanes, job.channels - first));
        job.for_each_tap(pixel, [&](std::int64_t tap, std::int64_t offset) {
          pooler.add(static_cast<T>(tap), offset, pixel * job.channels);
        });
        pooler.write(pixel * job.channels);
      }
    }
  });
}

}  // namespace

void CpuBackend::pool(const Pooling& job) {
  const bool needs_double = job.dtype == float64 || job.height.kernel * job.width.kernel > 1 << 24;
  parallel_for(job.pixels(), ceil_div(thread_grain / 4, job.channels), [&](std::int64_t begin, std::int64_t end) {
    needs_double ? pool_pixels<double>(job, begin, end) : pool_pixels<float>(job, begin, end);
  });
}

}  // namespace halfstep::kernels::cpu
