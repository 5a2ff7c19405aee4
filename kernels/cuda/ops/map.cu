// Elementwise ops. Dtypes are chosen at run time, by a branch that all threads take alike, so each formula needs only a
// few kernels: one with 16-byte loads for floating arrays whose lines are dense, and one for any layout in each compute
// type.
#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

using detail::convert;

constexpr int pack_size = Pack<float>::size;

template <class T>
struct Map {
  struct Array {
    void* data;
    DType dtype;
    T constant;
  };

  Array arrays[LoopNest::max_arrays];  ///< The result, then the inputs.
  LoopNest loops;
};

template <class Formula, class T>
__global__ void map_strided(const __grid_constant__ Map<T> map) {
  for (std::int64_t i = first_item(); i < map.loops.count; i += item_stride()) {
    const LoopNest::Offsets at = map.loops.locate(i);
    T in[3] = {};
#pragma unroll
    for (int k = 0; k < Formula::arity; ++k) {
      const auto& array = map.arrays[k + 1];
      in[k] = array.data != nullptr ? detail::load<T>(array.data, array.dtype, at.of[k + 1]) : array.constant;
    }
    detail::store(map.arrays[0].data, map.arrays[0].dtype, at.of[0], formula::apply<Formula>(in[0], in[1], in[2]));
  }
}

template <class Formula>
__global__ void map_packed(const __grid_constant__ Map<float> map) {
  const std::int64_t count = map.loops.count;
  for (std::int64_t first = first_item() * pack_size; first < count; first += item_stride() * pack_size) {
    const LoopNest::Offsets at = map.loops.locate(first);
    Pack<float> in[3] = {};
#pragma unroll
    for (int k = 0; k < Formula::arity; ++k) {
      const auto& array = map.arrays[k + 1];
      if (map.loops.strides[0][k + 1] != 0) {
        in[k] = Pack<float>::load({array.data, array.dtype}, at.of[k + 1], count - first);
        continue;
      }
      const float value =
          array.data != nullptr ? detail::load<float>(array.data, array.dtype, at.of[k + 1]) : array.constant;
      for (float& lane : in[k].values) lane = value;
    }
#pragma unroll
    for (int lane = 0; lane < pack_size; ++lane) {
      in[0].values[lane] = formula::apply<Formula>(in[0].values[lane], in[1].values[lane], in[2].values[lane]);
    }
    in[0].store({map.arrays[0].data, map.arrays[0].dtype}, at.of[0], count - first);
  }
}

bool is_packable(const Map<float>& map) {
  for (int k = 0; k < LoopNest::max_arrays; ++k) {
    const auto& array = map.arrays[k];
    if (k > 0 && map.loops.strides[0][k] == 0) continue;
    if (map.loops.strides[0][k] != 1 || detail::widened(array.dtype) != float32) return false;
  }
  return map.loops.rank == 1 ? map.loops.count >= pack_size : map.loops.sizes[0] % pack_size == 0;
}

template <class Formula, class T>
void launch_map(const CudaBackend& backend, const View& out, std::span<const View> inputs) {
  Map<T> map{{{out.data, out.dtype, T()}}, plan_map(out, inputs)};
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    map.arrays[k + 1] = {inputs[k].data, inputs[k].dtype, convert<T>(inputs[k].constant)};
  }
  if constexpr (std::is_same_v<T, float>) {
    if (is_packable(map)) {
      return launch(backend, map_packed<Formula>, blocks_for(backend, ceil_div(map.loops.count, pack_size)),
                    block_threads, map);
    }
  }
  launch(backend, map_strided<Formula, T>, blocks_for(backend, map.loops.count), block_threads, map);
}

}  // namespace

void CudaBackend::map(const formula::Any& formula, DType compute, const View& out, std::span<const View> inputs) {
  formula::visit(formula, compute,
                 [&](auto chosen, auto type) { launch_map<decltype(chosen), decltype(type)>(*this, out, inputs); });
}

}  // namespace halfstep::kernels::cuda
