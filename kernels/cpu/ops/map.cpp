#include <algorithm>
#include <utility>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/simd/eigen.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu {
namespace {

template <class T>
using RunFunction = void (*)(T* out, const T* a, const T* b, const T* c, std::int64_t count);

template <class Formula, class T>
void compute_run(T* out, const T* a, const T* b, const T* c, std::int64_t count) {
  constexpr bool is_float = std::is_same_v<T, float>;
  if constexpr (is_float && std::is_same_v<Formula, formula::Exp>) {
    eigen().exp(out, a, count);
  } else if constexpr (is_float && std::is_same_v<Formula, formula::Log>) {
    eigen().log(out, a, count);
  } else if constexpr (is_float && std::is_same_v<Formula, formula::Tanh>) {
    eigen().tanh(out, a, count);
  } else if constexpr (requires { Formula::exponent(*a); }) {
    alignas(64) T storage[run_length];
    T* powers = storage;
    vector_for(0, count, [=](std::int64_t i) { powers[i] = Formula::exponent(a[i]); });
    exponentiate(powers, count);
    vector_for(0, count, [=, rest = Formula::arity > 1 ? b : a](std::int64_t i) {
      out[i] = Formula::finish(powers[i], a[i], rest[i]);
    });
  } else {
    vector_for(0, count, [=](std::int64_t i) { out[i] = formula::apply<Formula>(a[i], b[i], c[i]); });
  }
}

/// Iterations [begin, end) of the loop nest, a run at a time. A null `compute` copies.
template <class T>
void map_range(RunFunction<T> compute, const LoopNest& loops, const View& out, std::span<const View> inputs,
               std::int64_t begin, std::int64_t end) {
  alignas(64) T buffers[LoopNest::max_arrays][run_length];
  const T* operands[LoopNest::max_arrays - 1] = {buffers[1], buffers[2], buffers[3]};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].data != nullptr) continue;
    std::fill_n(buffers[i + 1], std::min(run_length, end - begin), detail::convert<T>(inputs[i].constant));
  }
  for (std::int64_t at = begin, count = 0; at < end; at += count) {
    count = std::min({run_length, end - at, loops.sizes[0] - at % loops.sizes[0]});
    const LoopNest::Offsets offsets = loops.locate(at);
    const auto line = [&](const View& view, std::size_t array) {
      return StridedRun(view.data, view.dtype, loops.strides[0][array]).from(offsets.of[array]);
    };
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].data != nullptr) operands[i] = line(inputs[i], i + 1).read(count, buffers[i + 1]);
    }
    const StridedRun result = line(out, 0);
    if (compute == nullptr) {
      result.write(count, operands[0]);
    } else {
      compute(result.target(buffers[0]), operands[0], operands[1], operands[2], count);
      result.write(count, result.target(buffers[0]));
    }
  }
}

template <class T>
void map_all(RunFunction<T> compute, const View& out, std::span<const View> inputs) {
  LoopNest loops = plan_map(out, inputs);
  // A long strided run beats a very short dense one, such as an image's three channels.
  if (loops.rank > 1 && loops.sizes[0] < 8 && loops.sizes[1] > loops.sizes[0]) {
    std::swap(loops.sizes[0], loops.sizes[1]);
    std::swap(loops.strides[0], loops.strides[1]);
  }
  parallel_for(loops.count, thread_grain,
               [&](std::int64_t begin, std::int64_t end) { map_range(compute, loops, out, inputs, begin, end); });
}

}  // namespace

void CpuBackend::map(const formula::Any& formula, DType compute, const View& out, std::span<const View> inputs) {
  formula::visit(formula, compute, [&]<class Formula, class T>(Formula /*formula*/, T /*type*/) {
    map_all<T>(std::is_same_v<Formula, formula::Copy> ? nullptr : compute_run<Formula, T>, out, inputs);
  });
}

}  // namespace halfstep::kernels::cpu
