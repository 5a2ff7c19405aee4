// Any job can run an item at a time. Those that touch whole activations or weights also have a way that uses vectors.
#include "halfstep/kernels/cpu/ops/per_item.h"

#include <bit>
#include <cstring>
#include <numeric>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/random_words.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu {
namespace {

template <class Work>
void run_items(const Work& work) {
  parallel_for(work.items(), 256, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t item = begin; item < end; ++item) work(item);
  });
}

template <class Work>
void run_job(const Work& work) {
  run_items(work);
}

template <class T>
void drop_range(const Dropout& job, std::int64_t begin, std::int64_t end) {
  alignas(64) T buffers[2][run_length];
  for (std::int64_t at = begin; at < end; at += run_length) {
    const std::int64_t count = std::min(run_length, end - at);
    const auto read = [&](const Rows& rows, T* buffer) {
      return StridedRun(rows.data, rows.dtype).from(at).read(count, buffer);
    };
    const StridedRun out = StridedRun(job.out.data, job.out.dtype).from(at);
    T* values = out.target(buffers[0]);
    apply_mask(values, read(job.x, buffers[0]), job.mask, at, count);
    if (job.addend.data != nullptr) {
      vector_for(0, count, [values, addend = read(job.addend, buffers[1])](std::int64_t i) { values[i] += addend[i]; });
    }
    if (job.rectifies) vector_for(0, count, [values](std::int64_t i) { values[i] = formula::Relu()(values[i]); });
    out.write<T>(count, values);
  }
}

void run_job(const Dropout& job) {
  parallel_for(job.out.size, thread_grain, [&](std::int64_t begin, std::int64_t end) {
    job.needs_double() ? drop_range<double>(job, begin, end) : drop_range<float>(job, begin, end);
  });
}

void run_job(const RandomFill& job) {
  if (job.kind != RandomFill::Kind::signs || job.out.dtype == float64) return run_items(job);
  constexpr std::int64_t blocks = run_length / 32;
  parallel_for(job.out.size, thread_grain, [&](std::int64_t begin, std::int64_t end) {
    alignas(64) std::uint32_t words[4 * blocks];
    alignas(64) float signs[run_length];
    alignas(64) float buffer[run_length];
    for (std::int64_t at = begin; at < end; at += run_length) {
      const std::int64_t count = std::min(run_length, end - at);
      const StridedRun out = StridedRun(job.out.data, job.out.dtype).from(at);
      draw_words(words, job.philox, at / 32, blocks);
      vectorised([&] {
        for (std::int64_t block = 0; 32 * block < count; ++block) {
          for (int lane = 0; lane < 32; ++lane) signs[32 * block + lane] = RandomFill::sign(words[4 * block], lane);
        }
      });
      const float* held = job.factor != 0 ? out.read(count, buffer) : nullptr;
      vector_for(0, count,
                 [&signs, held, to = out.target(buffer), factor = static_cast<float>(job.factor)](std::int64_t i) {
                   to[i] = held != nullptr ? signs[i] * held[i] * factor : signs[i];
                 });
      out.write<float>(count, out.target(buffer));
    }
  });
}

void run_job(const RunningSum& job) {
  if (job.out.dtype == int64) return run_items(job);
  parallel_for(job.items(), ceil_div(thread_grain, job.width), [&](std::int64_t begin, std::int64_t end) {
    const Workspace<double> buffer(job.width);
    double* sums = buffer.data();
    for (std::int64_t row = begin; row < end; ++row) {
      const double* x = StridedRun(job.x.data, job.x.dtype).from(row * job.width).read(job.width, sums);
      const auto sum_from = [&](const auto& in, const auto& out) { std::partial_sum(in, in + job.width, out); };
      job.from_end ? sum_from(std::reverse_iterator(x + job.width), std::reverse_iterator(sums + job.width))
                   : sum_from(x, sums);
      StridedRun(job.out.data, job.out.dtype).from(row * job.width).write<double>(job.width, sums);
    }
  });
}

/// A value of up to 32 bits and its position fit one integer, in the order that is wanted.
void run_job(const TopK& job) {
  if (detail::widened(job.dtype) != float32 || job.width > UINT32_MAX) return run_items(job);
  parallel_for(job.rows, ceil_div(thread_grain / 8, job.width), [&](std::int64_t begin, std::int64_t end) {
    const Workspace<float> buffer(job.width);
    const Workspace<std::uint64_t> room(job.width);
    std::uint64_t* keys = room.data();
    for (std::int64_t row = begin; row < end; ++row) {
      const float* x = StridedRun(job.x, job.dtype).from(row * job.width).read(job.width, buffer.data());
      vector_for(0, job.width, [=, turn = job.largest ? ~0U : 0U](std::int64_t i) {
        const auto bits = std::bit_cast<std::uint32_t>(x[i] + 0.0F);  // That makes the two zeros alike.
        const std::uint32_t rank = x[i] != x[i] ? ~0U : (bits >> 31 != 0 ? ~bits : bits | 1U << 31);
        keys[i] = std::uint64_t{rank ^ turn} << 32 | static_cast<std::uint32_t>(i);
      });
      4 * job.count > job.width ? std::sort(keys, keys + job.width)
                                : std::partial_sort(keys, keys + job.count, keys + job.width);
      for (std::int64_t i = 0; i < job.count; ++i) job.out[row * job.count + i] = static_cast<std::uint32_t>(keys[i]);
    }
  });
}

/// A line at a time. Embeddings and `index_select` choose whole lines, which can be copied as they are.
void run_job(const Gather& job) {
  const std::int64_t* steps = job.loops.strides[0];
  const std::int64_t length = job.loops.sizes[0];
  const bool is_whole = steps[0] == 1 && steps[1] == 0 && steps[2] == 1;
  detail::visit_dtype(job.dtype, [&]<class Stored>(Stored /*stored*/) {
    parallel_for(job.items() / length, ceil_div(thread_grain, length), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t line = begin; line < end; ++line) {
        const LoopNest::Offsets at = job.loops.locate(line * length);
        Stored* out = static_cast<Stored*>(job.out) + at.of[0];
        for (std::int64_t i = 0; i < (is_whole ? 1 : length); ++i) {
          const std::int64_t chosen = job.index[at.of[1] + i * steps[1]];
          if (!job.fault->admits(Fault::Kind::index, chosen, job.x_size)) return;
          const Stored* x = static_cast<const Stored*>(job.x) + at.of[2] + i * steps[2] + chosen * job.x_stride;
          is_whole ? void(std::copy_n(x, length, out)) : void(out[i * steps[0]] = *x);
        }
      }
    });
  });
}

/// An embedding's gradient adds whole runs. Threads take different columns, so the order of the sums stays fixed.
void run_job(const ScatterAdd& job) {
  const std::int64_t* steps = job.loops.strides[0];
  if (job.loops.rank != 1 || steps[0] != 1 || steps[1] != 0 || steps[2] != 1 || job.out_dtype != float32) {
    return run_items(job);
  }
  parallel_for(job.items(), widest_share(job.items(), 128), [&](std::int64_t begin, std::int64_t end) {
    const Workspace<float> buffer(end - begin);
    for (std::int64_t i = 0; i < job.length; ++i) {
      const std::int64_t chosen = job.index[i * job.index_stride];
      if (!job.fault->admits(Fault::Kind::index, chosen, job.out_size)) continue;
      const float* addend =
          StridedRun(job.x, job.x_dtype).from(i * job.x_stride + begin).read(end - begin, buffer.data());
      float* sums = static_cast<float*>(job.out) + chosen * job.out_stride + begin;
      vector_for(0, end - begin, [=](std::int64_t c) { sums[c] += addend[c]; });
    }
  });
}

}  // namespace

template <class T>
void apply_mask(T* out, const T* values, const DropoutMask& mask, std::int64_t first, std::int64_t count) {
  constexpr int per_block = DropoutMask::per_block;
  alignas(64) std::uint32_t words[4 * (run_length / per_block + 1)];
  for (std::int64_t done = 0; done < count; done += run_length) {
    const std::int64_t size = std::min(run_length, count - done);
    const std::int64_t skipped = (first + done) % per_block;
    draw_words(words, mask.philox, (first + done) / per_block, ceil_div(skipped + size, per_block));
    vector_for(0, size,
               [to = out + done, from = values + done, bytes = reinterpret_cast<const char*>(words) + 2 * skipped,
                threshold = mask.threshold, factor = static_cast<T>(mask.factor)](std::int64_t i) {
                 std::uint16_t bits = 0;
                 std::memcpy(&bits, bytes + 2 * i, sizeof bits);
                 to[i] = from[i] * (bits < threshold ? 0 : factor);
               });
  }
}

template void apply_mask(float*, const float*, const DropoutMask&, std::int64_t, std::int64_t);
template void apply_mask(double*, const double*, const DropoutMask&, std::int64_t, std::int64_t);

void CpuBackend::run(const PerItemKernel& job) {
  std::visit([](const auto& work) { run_job(work); }, job);
  raise_fault();
}

}  // namespace halfstep::kernels::cpu
