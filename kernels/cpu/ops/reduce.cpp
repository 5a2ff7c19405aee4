// A long sum is cut into parts by its shape alone, so a result does not depend on the number of threads.
#include <algorithm>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/tile.h"

namespace halfstep::kernels::cpu {
namespace {

/// Values are read as `Value`, and combined as T.
template <class Combine, class T, class Value>
struct Reduction {
  const ReductionLoops& loops;
  const View& x;
  T identity;

  /// For an input that lies along the reduced dimensions: terms [begin, end) of one output.
  T along(std::int64_t offset, std::int64_t begin, std::int64_t end) const {
    alignas(64) Value buffer[run_length];
    const LoopNest& reduced = loops.reduced;
    const StridedRun line = StridedRun(x.data, x.dtype, reduced.strides[0][0]).from(offset);
    T total = identity;
    for (std::int64_t at = begin, count = 0; at < end; at += count) {
      count = std::min({run_length, end - at, reduced.sizes[0] - at % reduced.sizes[0]});
      const Value* values = line.from(reduced.locate(at).of[0]).read(count, buffer);
      total = Combine()(total, vector_fold(count, identity, Combine(), [=](std::int64_t i) -> T { return values[i]; }));
    }
    return total;
  }

  /// For one that lies across them: those terms of `count` neighbouring outputs together.
  void across(T* totals, std::int64_t count, std::int64_t offset, std::int64_t begin, std::int64_t end) const {
    alignas(64) Value buffer[run_length];
    const LoopNest& reduced = loops.reduced;
    const StridedRun line = StridedRun(x.data, x.dtype, loops.kept.strides[0][0]).from(offset);
    std::fill_n(totals, count, identity);
    for (std::int64_t at = begin, rows = 0; at < end; at += rows) {
      rows = std::min({run_length / count, end - at, reduced.sizes[0] - at % reduced.sizes[0]});
      vectorised(
          [=, values = Tile{line.from(reduced.locate(at).of[0]), reduced.strides[0][0], rows, count}.read(buffer)] {
            for (const Value* row = values; row < values + rows * count; row += count) {
              HALFSTEP_INDEPENDENT
              for (std::int64_t i = 0; i < count; ++i) totals[i] = Combine()(totals[i], static_cast<T>(row[i]));
            }
          });
    }
  }

  void run(const View& out, T divisor) const {
    const LoopNest& kept = loops.kept;
    const std::int64_t terms = loops.reduced.count;
    const std::int64_t width = loops.reduces_innermost() ? 1 : std::min(kept.sizes[0], run_length);
    const std::int64_t per_line = ceil_div(kept.sizes[0], width);
    const std::int64_t groups = kept.count / kept.sizes[0] * per_line;
    const std::int64_t parts =
        std::clamp<std::int64_t>(std::min(terms * width / thread_grain, terms / 16), 1, ceil_div(32, groups));
    const Workspace<T> partial(parts > 1 ? groups * parts * width : 0);
    const auto size_of_group = [&](std::int64_t group) {
      return std::min(width, kept.sizes[0] - group % per_line * width);
    };
    const auto start_of = [&](std::int64_t group) {
      return kept.locate(group / per_line * kept.sizes[0] + group % per_line * width);
    };
    const auto write = [&](T* totals, std::int64_t count, std::int64_t offset) {
      for (std::int64_t i = 0; divisor != 1 && i < count; ++i) totals[i] /= divisor;
      if (count == 1) return detail::store(out.data, out.dtype, offset, *totals);
      StridedRun(out.data, out.dtype, kept.strides[0][1]).from(offset).write<T>(count, totals);
    };

    parallel_for(groups * parts, ceil_div(thread_grain, terms * width / parts + 1),
                 [&](std::int64_t begin, std::int64_t end) {
                   alignas(64) T buffer[run_length];
                   for (std::int64_t job = begin; job < end; ++job) {
                     const LoopNest::Offsets start = start_of(job / parts);
                     const std::int64_t count = size_of_group(job / parts);
                     const std::int64_t first = terms * (job % parts) / parts;
                     const std::int64_t last = terms * (job % parts + 1) / parts;
                     T* totals = parts > 1 ? partial.data() + job * width : buffer;
                     width == 1 ? void(*totals = along(start.of[0], first, last))
                                : across(totals, count, start.of[0], first, last);
                     if (parts == 1) write(totals, count, start.of[1]);
                   }
                 });
    for (std::int64_t group = 0; parts > 1 && group < groups; ++group) {
      T* totals = partial.data() + group * parts * width;
      for (const T* more = totals + width; more < totals + parts * width; more += width) {
        std::transform(totals, totals + size_of_group(group), more, totals, Combine());
      }
      write(totals, size_of_group(group), start_of(group).of[1]);
    }
  }
};

}  // namespace

void CpuBackend::reduce(Reducer reducer, const View& out, const View& x, double divisor) {
  const ReductionLoops loops(out, x);
  visit_reducer(reducer, x.dtype, [&]<class Combine, class T>(Combine /*combine*/, T identity) {
    if constexpr (std::is_same_v<T, double>) {
      if (x.dtype != float64) return Reduction<Combine, T, float>{loops, x, identity}.run(out, divisor);
    }
    Reduction<Combine, T, T>{loops, x, identity}.run(out, static_cast<T>(divisor));
  });
}

}  // namespace halfstep::kernels::cpu
