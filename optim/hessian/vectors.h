// A point in the space of a model's weights, as a tensor for each parameter. The tape must be off.
#pragma once

#include <cmath>
#include <vector>

#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/reductions.h"

namespace halfstep::detail {

using WeightVector = std::vector<Tensor>;

inline double dot_of(const WeightVector& a, const WeightVector& b) {
  Tensor total;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const Tensor term = cast(sum(a[i] * b[i]), float64);
    total = i == 0 ? term : total + term;
  }
  return total.item();
}

inline double norm_of(const WeightVector& a) { return std::sqrt(sum_of_squares(a, a[0].device()).item()); }

inline void scale_by(const WeightVector& a, double factor) {
  scale_all(a, tensor({factor}, {}, {float64, a[0].device()}));
}

/// a += factor b. An empty `a` is zero.
inline void add_multiple(WeightVector& a, double factor, const WeightVector& b) {
  a.resize(b.size());
  for (std::size_t i = 0; i < b.size(); ++i) {
    a[i].defined() ? add_into(a[i], factor * b[i]) : void(a[i] = factor * b[i]);
  }
}

/// Takes from `a` its part along `unit`, and returns how much that was.
inline double project_out(WeightVector& a, const WeightVector& unit) {
  const double along = dot_of(a, unit);
  add_multiple(a, -along, unit);
  return along;
}

}  // namespace halfstep::detail
