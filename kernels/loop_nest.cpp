#include "halfstep/kernels/loop_nest.h"

#include <array>

#include "halfstep/core/layout.h"

namespace halfstep::kernels {

LoopNest plan_walk(const Shape& shape, std::span<const Shape* const> strides) {
  LoopNest loops;
  loops.count = shape.numel();
  const Shape order = detail::memory_order(shape, *strides[0]);
  for (std::size_t i = order.size(); i-- > 0;) {
    const std::int64_t d = order[i];
    if (shape[d] == 1) continue;
    bool continues = loops.rank > 0;
    for (std::size_t a = 0; continues && a < strides.size(); ++a) {
      continues = (*strides[a])[d] == loops.sizes[loops.rank - 1] * loops.strides[loops.rank - 1][a];
    }
    if (continues) {
      loops.sizes[loops.rank - 1] *= shape[d];
      continue;
    }
    loops.sizes[loops.rank] = shape[d];
    for (std::size_t a = 0; a < strides.size(); ++a) loops.strides[loops.rank][a] = (*strides[a])[d];
    ++loops.rank;
  }
  if (loops.rank == 0) loops.sizes[loops.rank++] = 1;
  return loops;
}

LoopNest plan_map(const View& out, std::span<const View> inputs) {
  std::array<const Shape*, LoopNest::max_arrays> strides{&out.strides};
  for (std::size_t i = 0; i < inputs.size(); ++i) strides[i + 1] = &inputs[i].strides;
  return plan_walk(out.shape, {strides.data(), inputs.size() + 1});
}

ReductionLoops::ReductionLoops(const View& out, const View& x) {
  Shape reduced_shape = x.shape;
  for (std::size_t d = 0; d < x.shape.size(); ++d) {
    if (out.shape[d] == x.shape[d]) reduced_shape[d] = 1;
  }
  kept = plan_walk(out.shape, std::array{&x.strides, &out.strides});
  reduced = plan_walk(reduced_shape, std::array{&x.strides});
}

}  // namespace halfstep::kernels
