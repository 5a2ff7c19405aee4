// Softmax of each row, or its logarithm, and their gradients. With p = softmax(x):
//
//   dx = p (g - sum(g p)),  or for the logarithm  dx = g - p sum(g)
#pragma once

#include <cmath>

#include "halfstep/kernels/shared/rows/row_wise.h"

namespace halfstep::kernels {

struct Softmax {
  RowShape shape = {};
  int order = 0;  ///< 1 for dx.
  bool is_log = false;
  Rows x = {};
  Rows g = {};
  Rows out = {};

  template <class T, template <class> class Team>
  HALFSTEP_SHARED void operator()(Team<T>& team, std::int64_t row) const {
    const auto xs = team.read(x, row);
    const T largest = team.max([=](std::int64_t i) { return xs[i]; });
    const auto exps = team.exp([=](std::int64_t i) { return xs[i] - largest; });
    const T total = team.sum([=](std::int64_t i) { return exps[i]; });
    const auto p = [=, share = 1 / total](std::int64_t i) { return exps[i] * share; };
    if (order == 0) {
      if (!is_log) return team.write(out, row, p);
      return team.write(out, row, [=, log = std::log(total)](std::int64_t i) { return xs[i] - largest - log; });
    }
    const auto gs = team.read(g, row);
    if (is_log) {
      const T all = team.sum([=](std::int64_t i) { return gs[i]; });
      return team.write(out, row, [=](std::int64_t i) { return gs[i] - p(i) * all; });
    }
    const T expected = team.sum([=](std::int64_t i) { return gs[i] * p(i); });
    team.write(out, row, [=](std::int64_t i) { return p(i) * (gs[i] - expected); });
  }
};

}  // namespace halfstep::kernels
