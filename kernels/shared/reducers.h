// Reductions. Floating values of every width are accumulated in double, and integers in int64_t.
#pragma once

#include <cstdint>
#include <limits>

#include "halfstep/kernels/shared/elementwise/formulas.h"

namespace halfstep::kernels {

enum class Reducer : std::uint8_t { sum, max, min };

/// Calls `visitor(combine, identity)`. The identity has the accumulator's type.
template <class Visitor>
void visit_reducer(Reducer reducer, DType dtype, const Visitor& visitor) {
  const auto choose = [&](auto lowest, auto highest) {
    switch (reducer) {
      case Reducer::sum: return visitor(formula::Add(), decltype(lowest)(0));
      case Reducer::max: return visitor(formula::Maximum(), lowest);
      case Reducer::min: return visitor(formula::Minimum(), highest);
    }
  };
  constexpr double infinity = std::numeric_limits<double>::infinity();
  is_floating(dtype) ? choose(-infinity, infinity) : choose(std::int64_t{INT64_MIN}, std::int64_t{INT64_MAX});
}

}  // namespace halfstep::kernels
