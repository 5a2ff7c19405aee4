// Reading and adding along one dimension at given indices. In both, the loop nest's arrays are the tensor that has the
// index's shape, the index, and the indexed tensor with that dimension held still.
#pragma once

#include <cmath>
#include <cstdint>

#include "halfstep/core/element.h"
#include "halfstep/kernels/loop_nest.h"
#include "halfstep/kernels/shared/fault.h"

namespace halfstep::kernels {

/// out[.., i, ..] = x[.., index[.., i, ..], ..], an item for each element.
struct Gather {
  void* out;
  const void* x;
  const std::int64_t* index;
  DType dtype;
  LoopNest loops;
  std::int64_t x_size;
  std::int64_t x_stride;
  Fault* fault;

  HALFSTEP_SHARED std::int64_t items() const { return loops.count; }

  HALFSTEP_SHARED void operator()(std::int64_t item) const {
    const LoopNest::Offsets at = loops.locate(item);
    const std::int64_t chosen = index[at.of[1]];
    if (!fault->admits(Fault::Kind::index, chosen, x_size)) return detail::store(out, dtype, at.of[0], NAN);
    detail::visit_dtype(dtype, [&](auto stored) {
      using Stored = decltype(stored);
      static_cast<Stored*>(out)[at.of[0]] = static_cast<const Stored*>(x)[at.of[2] + chosen * x_stride];
    });
  }
};

/// out[.., index[.., i, ..], ..] += x[.., i, ..], where `out` is FP32 or FP64. An item is a whole line along the
/// dimension, so no two threads add to one place and the order of the sums is fixed.
struct ScatterAdd {
  void* out;
  const void* x;
  const std::int64_t* index;
  DType out_dtype;
  DType x_dtype;
  LoopNest loops;
  std::int64_t length;
  std::int64_t x_stride;
  std::int64_t index_stride;
  std::int64_t out_size;
  std::int64_t out_stride;
  Fault* fault;

  HALFSTEP_SHARED std::int64_t items() const { return loops.count; }

  HALFSTEP_SHARED void operator()(std::int64_t item) const {
    const LoopNest::Offsets at = loops.locate(item);
    for (std::int64_t i = 0; i < length; ++i) {
      const std::int64_t chosen = index[at.of[1] + i * index_stride];
      if (!fault->admits(Fault::Kind::index, chosen, out_size)) continue;
      const std::int64_t place = at.of[2] + chosen * out_stride;
      const auto addend = detail::load<double>(x, x_dtype, at.of[0] + i * x_stride);
      detail::store(out, out_dtype, place, detail::load<double>(out, out_dtype, place) + addend);
    }
  }
};

/// out[i] = start + i * step.
struct Sequence {
  Flat out;
  std::int64_t start;
  std::int64_t step;

  HALFSTEP_SHARED std::int64_t items() const { return out.size; }
  HALFSTEP_SHARED void operator()(std::int64_t i) const { detail::store(out.data, out.dtype, i, start + i * step); }
};

}  // namespace halfstep::kernels
