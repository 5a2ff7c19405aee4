#include <algorithm>
#include <utility>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/simd/eigen.h"
#include "halfstep/kernels/cpu/simd/tile.h"

namespace halfstep::kernels::cpu {
namespace {

template <class T>
using RunFunction = void (*)(T* out, const T* a, const T* b, const T* c, std::int64_t count);

/// Eigen's vector form of a formula, or null.
template <class Formula>
constexpr auto eigen_form = nullptr;
// clang-format off
template <> constexpr auto eigen_form<formula::Exp> = &EigenRoutines::exp;
template <> constexpr auto eigen_form<formula::Log> = &EigenRoutines::log;
template <> constexpr auto eigen_form<formula::Tanh> = &EigenRoutines::tanh;
template <> constexpr auto eigen_form<formula::Sin> = &EigenRoutines::sin;
template <> constexpr auto eigen_form<formula::Cos> = &EigenRoutines::cos;
template <> constexpr auto eigen_form<formula::Expm1> = &EigenRoutines::expm1;
template <> constexpr auto eigen_form<formula::Log1p> = &EigenRoutines::log1p;
// clang-format on

template <class Formula, class T>
void compute_run(T* out, const T* a, const T* b, const T* c, std::int64_t count) {
  if constexpr (std::is_same_v<T, float> && std::is_member_pointer_v<decltype(eigen_form<Formula>)>) {
    (eigen().*eigen_form<Formula>)(out, a, count);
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

/// The two innermost loops, cut into tiles that each fill a run.
struct MapTiling {
  explicit MapTiling(const LoopNest& given) : loops(given) {
    if (loops.rank == 1) loops.sizes[loops.rank++] = 1;
    // A long strided run beats a very short dense one, such as an image's three channels.
    if (loops.sizes[0] < 8 && loops.sizes[1] > loops.sizes[0]) exchange(0, 1);
    columns = std::min(loops.sizes[0], run_length);
    // An input that lies across the result is read in squares, so that all of each cache line is used.
    for (int d = 1; d < loops.rank && columns >= tile_side; ++d) {
      for (int array = 1; array < LoopNest::max_arrays; ++array) {
        if (loops.strides[0][array] <= 1 || loops.strides[d][array] != 1 || loops.sizes[d] < tile_side) continue;
        exchange(1, d);
        columns = tile_side;
      }
    }
    rows = std::min(loops.sizes[1], run_length / columns);
    tiles = loops;
    tiles.sizes[0] = ceil_div(loops.sizes[0], columns);
    tiles.sizes[1] = ceil_div(loops.sizes[1], rows);
    tiles.count = loops.count / (loops.sizes[0] * loops.sizes[1]) * tiles.sizes[0] * tiles.sizes[1];
    for (std::int64_t& stride : tiles.strides[0]) stride *= columns;
    for (std::int64_t& stride : tiles.strides[1]) stride *= rows;
  }

  void exchange(int a, int b) {
    std::swap(loops.sizes[a], loops.sizes[b]);
    std::swap(loops.strides[a], loops.strides[b]);
  }

  LoopNest loops;
  LoopNest tiles;
  std::int64_t rows;
  std::int64_t columns;
};

/// A null `compute` copies.
template <class T>
void map_tiles(RunFunction<T> compute, const MapTiling& tiling, const View& out, std::span<const View> inputs,
               std::int64_t begin, std::int64_t end) {
  const auto& [loops, tiles, most_rows, most_columns] = tiling;
  alignas(64) T buffers[LoopNest::max_arrays][run_length];
  const T* operands[LoopNest::max_arrays - 1] = {buffers[1], buffers[2], buffers[3]};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].data != nullptr) continue;
    std::fill_n(buffers[i + 1], most_rows * most_columns, detail::convert<T>(inputs[i].constant));
  }
  for (std::int64_t at = begin; at < end; ++at) {
    const std::int64_t rows = std::min(most_rows, loops.sizes[1] - at / tiles.sizes[0] % tiles.sizes[1] * most_rows);
    const std::int64_t columns = std::min(most_columns, loops.sizes[0] - at % tiles.sizes[0] * most_columns);
    const LoopNest::Offsets offsets = tiles.locate(at);
    const auto tile = [&, &strides = tiling.loops.strides](const View& view, std::size_t array) {
      return Tile{StridedRun(view.data, view.dtype, strides[0][array]).from(offsets.of[array]), strides[1][array], rows,
                  columns};
    };
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].data != nullptr) operands[i] = tile(inputs[i], i + 1).read(buffers[i + 1]);
    }
    const Tile result = tile(out, 0);
    if (compute != nullptr) compute(result.target(buffers[0]), operands[0], operands[1], operands[2], rows * columns);
    result.write<T>(compute != nullptr ? result.target(buffers[0]) : operands[0]);
  }
}

template <class T>
void map_all(RunFunction<T> compute, const View& out, std::span<const View> inputs) {
  const MapTiling tiling(plan_map(out, inputs));
  parallel_for(tiling.tiles.count, thread_grain / (tiling.rows * tiling.columns),
               [&](std::int64_t begin, std::int64_t end) { map_tiles(compute, tiling, out, inputs, begin, end); });
}

}  // namespace

void CpuBackend::map(const formula::Any& formula, DType compute, const View& out, std::span<const View> inputs) {
  formula::visit(formula, compute, [&]<class Formula, class T>(Formula /*formula*/, T /*type*/) {
    map_all<T>(std::is_same_v<Formula, formula::Copy> ? nullptr : compute_run<Formula, T>, out, inputs);
  });
}

}  // namespace halfstep::kernels::cpu
