// RMS norm and its first two derivatives. With E the mean over a row, r = 1 / sqrt(E x^2 + eps) and xh = x r:
//
//   order 0   y  = w xh
//   order 1   dx = r (g w - xh p), with p = E(g w xh);  dw = g xh
//   order 2   the gradient of  sum(u dx) + sum(a dw),  with q = E(u xh) and t = r (u - xh q):
//             for x   r (a g - xh E(a g xh)) - r^2 (xh (E(u g w) - 3 p q) + u p + g w q)
//             for w   g t
//             for g   w t + a xh
//
// Layer norm is RMS norm of x - E x, plus a bias. Centring is linear and symmetric, so it then also applies to u, and
// to each gradient for x. What is written for w has yet to be summed down its columns.
#pragma once

#include <cmath>

#include "halfstep/kernels/shared/rows/row_wise.h"

namespace halfstep::kernels {

struct LayerNorm {
  RowShape shape = {};
  int order = 0;
  double eps = 0;
  bool centres = false;
  Rows x = {};
  Rows w = {};       ///< One row, like `a`.
  Rows addend = {};  ///< It may be absent. At order 0 it is the bias, of one row, and at order 1 it is added to dx.
  Rows g = {};
  Rows u = {};
  Rows a = {};
  Rows outputs[3] = {};  ///< y; or dx and dw; or the gradients for x, w and g.

  template <class T, template <class> class Team>
  HALFSTEP_SHARED void operator()(Team<T>& team, std::int64_t row) const {
    const auto mean = [&](const auto& term) { return team.sum(term) / static_cast<T>(shape.width); };
    const auto centre = [&](const auto& term) { return centres ? mean(term) : T(0); };
    const auto xs = team.read(x, row);
    const auto ws = team.read(w, 0);
    // The first value is taken off beforehand, or a large mean would be rounded by more than a small spread.
    const T first = centres ? detail::load<T>(x.data, x.dtype, row * shape.width) : T(0);
    const T shift = centre([=](std::int64_t i) { return xs[i] - first; });
    const auto d = [=](std::int64_t i) { return xs[i] - first - shift; };
    const T r = 1 / std::sqrt(mean([=](std::int64_t i) { return d(i) * d(i); }) + static_cast<T>(eps));
    const auto xh = [=](std::int64_t i) { return d(i) * r; };
    if (order == 0) {
      if (addend.data == nullptr) return team.write(outputs[0], row, [=](std::int64_t i) { return ws[i] * xh(i); });
      const auto bs = team.read(addend, 0);
      return team.write(outputs[0], row, [=](std::int64_t i) { return ws[i] * xh(i) + bs[i]; });
    }

    const auto gs = team.read(g, row);
    const T mean_gw = centre([=](std::int64_t i) { return gs[i] * ws[i]; });
    const auto gw = [=](std::int64_t i) { return gs[i] * ws[i] - mean_gw; };
    const T p = mean([=](std::int64_t i) { return gw(i) * xh(i); });
    if (order == 1) {
      const auto dx = [=](std::int64_t i) { return r * (gw(i) - xh(i) * p); };
      if (addend.data == nullptr) {
        team.write(outputs[0], row, dx);
      } else {
        team.write(outputs[0], row, [=, others = team.read(addend, row)](std::int64_t i) { return dx(i) + others[i]; });
      }
      return team.add_down(outputs[1], row, [=](std::int64_t i) { return gs[i] * xh(i); });
    }

    const auto given_u = team.read(u, row);
    const auto as = team.read(a, 0);
    const T mean_u = centre([=](std::int64_t i) { return given_u[i]; });
    const T mean_ag = centre([=](std::int64_t i) { return as[i] * gs[i]; });
    const auto us = [=](std::int64_t i) { return given_u[i] - mean_u; };
    const T q = mean([=](std::int64_t i) { return us(i) * xh(i); });
    const T of_a = mean([=](std::int64_t i) { return as[i] * gs[i] * xh(i); });
    const T of_u = mean([=](std::int64_t i) { return us(i) * gw(i); }) - 3 * p * q;
    const auto t = [=](std::int64_t i) { return r * (us(i) - xh(i) * q); };
    team.write(outputs[0], row, [=](std::int64_t i) {
      return r * (as[i] * gs[i] - mean_ag - xh(i) * of_a - r * (xh(i) * of_u + us(i) * p + gw(i) * q));
    });
    team.add_down(outputs[1], row, [=](std::int64_t i) { return gs[i] * t(i); });
    team.write(outputs[2], row, [=](std::int64_t i) { return ws[i] * t(i) + as[i] * xh(i); });
  }
};

}  // namespace halfstep::kernels
