// Group norm and resampling, with vectors along the channels. Their formulas are in shared/.
#include <algorithm>

#include "halfstep/kernels/cpu/ops/per_item.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu {
namespace {

/// The first or the last stage, for one part of an image. `buffers` has room for three parts and a pixel.
template <class T>
void group_norm_part(const GroupNorm& job, std::int64_t index, T* buffers) {
  const std::int64_t channels = job.channels;
  const std::int64_t n = index / job.parts();
  const std::int64_t first = index % job.parts() * GroupNorm::part_pixels;
  const std::int64_t size = std::min(GroupNorm::part_pixels, job.pixels - first) * channels;
  const auto line = [&](const Rows& rows) {
    return StridedRun(rows.data, rows.dtype).from((n * job.pixels + first) * channels);
  };
  const bool has_g = job.g.data != nullptr;
  const T* x = line(job.x).read(size, buffers);
  const T* g = has_g ? line(job.g).read(size, buffers + size) : x;
  const auto for_each_element = [=](const auto& body) {
    vectorised([=] {
      for (std::int64_t row = 0; row < size; row += channels) {
        HALFSTEP_INDEPENDENT
        for (std::int64_t c = 0; c < channels; ++c) body(row + c, c);
      }
    });
  };

  if (job.stage == GroupNorm::Stage::sums) {
    T* sums = static_cast<T*>(job.sums) + 2 * index * channels;
    std::fill_n(sums, 2 * channels, T(0));
    const T* centres = has_g ? job.plane<T>(job.statistics, 0, n)
                             : line(job.x).from(-first * channels).read(channels, buffers + 3 * size);
    return for_each_element([=](std::int64_t i, std::int64_t c) {
      const T d = x[i] - centres[c];
      const T a = has_g ? g[i] : d;
      sums[c] += a;
      sums[channels + c] += a * d;
    });
  }
  T* out = line(job.out).target(buffers + 2 * size);
  const auto from_x = [=, mean = job.plane<T>(job.statistics, 0, n), constant = job.plane<T>(job.table, 0, n),
                       factor = job.plane<T>(job.table, 1, n)](std::int64_t i, std::int64_t c) {
    return constant[c] + factor[c] * (x[i] - mean[c]);
  };
  if (has_g) {
    for_each_element([=, factor = job.plane<T>(job.table, 2, n)](std::int64_t i, std::int64_t c) {
      out[i] = from_x(i, c) + factor[c] * g[i];
    });
  } else {
    for_each_element([=](std::int64_t i, std::int64_t c) { out[i] = from_x(i, c); });
  }
  line(job.out).template write<T>(size, out);
}

template <class T>
void group_norm_stage(const GroupNorm& job) {
  const std::int64_t part_size = std::min(GroupNorm::part_pixels, job.pixels) * job.channels;
  parallel_for(job.images * job.parts(), ceil_div(thread_grain, part_size), [&](std::int64_t begin, std::int64_t end) {
    const Workspace<T> buffers(3 * part_size + job.channels);
    for (std::int64_t index = begin; index < end; ++index) group_norm_part(job, index, buffers.data());
  });
}

/// A line of the result takes the input's lines together first, and then their pixels.
template <class T>
void resample_lines(const Resample& job) {
  const std::int64_t read = job.across.read * job.channels;
  const std::int64_t written = job.across.written * job.channels;
  const std::int64_t grain = ceil_div(thread_grain, read * job.down.width + written);
  parallel_for(job.images * job.down.written, grain, [&](std::int64_t begin, std::int64_t end) {
    const Workspace<T> buffers(2 * read + written);
    T* upright = buffers.data();
    for (std::int64_t line = begin; line < end; ++line) {
      const std::int64_t row = line % job.down.written;
      const std::int64_t top = line / job.down.written * job.down.read + job.down.first(row);
      if (job.down.count(row) == 0) std::fill_n(upright, read, T(0));
      for (std::int64_t i = 0; i < job.down.count(row); ++i) {
        const T* x = StridedRun(job.x.data, job.x.dtype).from((top + i) * read).read(read, upright + read);
        const auto weight = static_cast<T>(job.down.weights(row)[i]);
        i == 0 ? vector_for(0, read, [=](std::int64_t k) { upright[k] = weight * x[k]; })
               : vector_for(0, read, [=](std::int64_t k) { upright[k] += weight * x[k]; });
      }
      const StridedRun result = StridedRun(job.out.data, job.out.dtype).from(line * written);
      T* out = result.target(upright + 2 * read);
      std::fill_n(out, written, T(0));
      vectorised([=, taps = job.across, channels = job.channels] {
        for (std::int64_t column = 0; column < taps.written; ++column) {
          const T* x = upright + taps.first(column) * channels;
          for (std::int64_t j = 0, count = taps.count(column); j < count; ++j, x += channels) {
            const auto weight = static_cast<T>(taps.weights(column)[j]);
            HALFSTEP_INDEPENDENT
            for (std::int64_t c = 0; c < channels; ++c) out[column * channels + c] += weight * x[c];
          }
        }
      });
      result.write<T>(written, out);
    }
  });
}

}  // namespace

void run_job(const GroupNorm& job) {
  if (job.stage == GroupNorm::Stage::solve) return share_out(job.items(), job);
  job.compute == float64 ? group_norm_stage<double>(job) : group_norm_stage<float>(job);
}

void run_job(const Resample& job) { job.x.dtype == float64 ? resample_lines<double>(job) : resample_lines<float>(job); }

}  // namespace halfstep::kernels::cpu
