// Threads share out the outputs and never one sum, so a result does not depend on their number.
#include <algorithm>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu {
namespace {

template <class Combine, class T>
struct Reduction {
  const ReductionLoops& loops;
  const View& out;
  const View& x;
  T identity;
  T divisor;

  /// For inputs that lie along the reduced dimensions: one output at a time.
  void along(std::int64_t begin, std::int64_t end) const {
    alignas(64) T buffer[run_length];
    const LoopNest& reduced = loops.reduced;
    for (std::int64_t output = begin; output < end; ++output) {
      const LoopNest::Offsets start = loops.kept.locate(output);
      const StridedRun line = StridedRun(x.data, x.dtype, reduced.strides[0][0]).from(start.of[0]);
      T total = identity;
      for (std::int64_t at = 0, count = 0; at < reduced.count; at += count) {
        count = std::min(run_length, reduced.sizes[0] - at % reduced.sizes[0]);
        const T* values = line.from(reduced.locate(at).of[0]).read(count, buffer);
        total = Combine()(total, vector_fold(count, identity, Combine(), [=](std::int64_t i) { return values[i]; }));
      }
      detail::store(out.data, out.dtype, start.of[1], total / divisor);
    }
  }

  /// For inputs that lie across them: a run of neighbouring outputs together.
  void across(std::int64_t begin, std::int64_t end) const {
    alignas(64) T buffer[run_length];
    alignas(64) T storage[run_length];
    T* totals = storage;
    const LoopNest& kept = loops.kept;
    for (std::int64_t output = begin, count = 0; output < end; output += count) {
      count = std::min({run_length, end - output, kept.sizes[0] - output % kept.sizes[0]});
      const LoopNest::Offsets start = kept.locate(output);
      const StridedRun line = StridedRun(x.data, x.dtype, kept.strides[0][0]).from(start.of[0]);
      std::fill_n(totals, count, identity);
      for (std::int64_t at = 0; at < loops.reduced.count; ++at) {
        const T* values = line.from(loops.reduced.locate(at).of[0]).read(count, buffer);
        vector_for(0, count, [=](std::int64_t i) { totals[i] = Combine()(totals[i], values[i]); });
      }
      for (std::int64_t i = 0; i < count; ++i) totals[i] /= divisor;
      StridedRun(out.data, out.dtype, kept.strides[0][1]).from(start.of[1]).write<T>(count, totals);
    }
  }
};

}  // namespace

void CpuBackend::reduce(Reducer reducer, const View& out, const View& x, double divisor) {
  const ReductionLoops loops(out, x);
  const bool along = loops.reduces_innermost();
  const std::int64_t run = along ? 1 : widest_share(loops.kept.count, 32);
  const std::int64_t grain = std::max(run, thread_grain / (loops.reduced.count + 1));
  visit_reducer(reducer, x.dtype, [&]<class Combine, class T>(Combine /*combine*/, T identity) {
    const Reduction<Combine, T> reduction{loops, out, x, identity, static_cast<T>(divisor)};
    parallel_for(loops.kept.count, grain, [&](std::int64_t begin, std::int64_t end) {
      along ? reduction.along(begin, end) : reduction.across(begin, end);
    });
  });
}

}  // namespace halfstep::kernels::cpu
