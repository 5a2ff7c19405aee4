// Reading and adding along one dimension at given indices. In both, the loop nest's arrays are the tensor that has the
// index's shape, the index, and the indexed tensor with that dimension held still.
#pragma once

#include <cmath>
#include <cstdint>

#include "halfstep/core/element.h"
#include "halfstep/kernels/loop_nest.h"
#include "halfstep/kernels/shared/fault.h"
#include "halfstep/kernels/shared/rows/row_wise.h"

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

/// out[.., index[.., i, ..], ..] += x[.., i, ..], where `out` is FP32, FP64 or int64. An item is a whole line along the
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
      const auto add_as = [&]<class T>(T /*type*/) {
        const T addend = detail::load<T>(x, x_dtype, at.of[0] + i * x_stride);
        detail::store(out, out_dtype, place, detail::load<T>(out, out_dtype, place) + addend);
      };
      out_dtype == DType::int64 ? add_as(std::int64_t()) : add_as(double());
    }
  }
};

/// As ScatterAdd, but an int64 `out` gets 1 + the last i that chose each place.
struct MarkLast {
  ScatterAdd walk;

  HALFSTEP_SHARED std::int64_t items() const { return walk.items(); }

  HALFSTEP_SHARED void operator()(std::int64_t item) const {
    const LoopNest::Offsets at = walk.loops.locate(item);
    for (std::int64_t i = 0; i < walk.length; ++i) {
      const std::int64_t chosen = walk.index[at.of[1] + i * walk.index_stride];
      if (!walk.fault->admits(Fault::Kind::index, chosen, walk.out_size)) continue;
      static_cast<std::int64_t*>(walk.out)[at.of[2] + chosen * walk.out_stride] = i + 1;
    }
  }
};

/// The sums so far along each row of a dense matrix, in double or int64_t. An item is a row.
struct RunningSum {
  Flat out;
  Rows x;
  std::int64_t width;
  bool from_end;

  HALFSTEP_SHARED std::int64_t items() const { return out.size / width; }

  HALFSTEP_SHARED void operator()(std::int64_t row) const {
    out.dtype == DType::int64 ? sum_row<std::int64_t>(row) : sum_row<double>(row);
  }

  template <class T>
  HALFSTEP_SHARED void sum_row(std::int64_t row) const {
    T total = 0;
    for (std::int64_t i = 0; i < width; ++i) {
      const std::int64_t at = row * width + (from_end ? width - 1 - i : i);
      total += detail::load<T>(x.data, x.dtype, at);
      detail::store(out.data, out.dtype, at, total);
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
