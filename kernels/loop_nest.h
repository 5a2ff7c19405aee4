// Loop nests over several strided arrays at once.
#pragma once

#include <cstdint>
#include <span>

#include "halfstep/core/half.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels {

/// Nested loops, innermost first, and the step that each of up to four arrays takes in each loop.
struct LoopNest {
  static constexpr int max_arrays = 4;

  struct Offsets {
    std::int64_t of[max_arrays] = {};
  };

  int rank = 0;
  std::int64_t count = 1;
  std::int64_t sizes[Shape::max_rank] = {};
  std::int64_t strides[Shape::max_rank][max_arrays] = {};

  /// Where each array is in iteration `index`.
  HALFSTEP_SHARED Offsets locate(std::int64_t index) const {
    Offsets offsets;
    for (int d = 0; d < rank; ++d) {
      const std::int64_t outer = d + 1 < rank ? index / sizes[d] : 0;
      const std::int64_t position = index - outer * sizes[d];
      for (int a = 0; a < max_arrays; ++a) offsets.of[a] += position * strides[d][a];
      index = outer;
    }
    return offsets;
  }
};

/// Orders the loops so that the first array is met in memory order, and merges those that run on into each other.
/// Dense arrays of one layout come out as a single loop. There is always at least one.
LoopNest plan_walk(const Shape& shape, std::span<const Shape* const> strides);

/// The arrays are `out`, then the inputs.
LoopNest plan_map(const View& out, std::span<const View> inputs);

/// A reduction as two nests: `kept` moves x and out, and `reduced` moves x alone.
struct ReductionLoops {
  ReductionLoops(const View& out, const View& x);

  /// Whether neighbours in x's memory go to the same output.
  bool reduces_innermost() const {
    return kept.count == 1 || (reduced.count > 1 && reduced.strides[0][0] < kept.strides[0][0]);
  }

  LoopNest kept;
  LoopNest reduced;
};

}  // namespace halfstep::kernels
