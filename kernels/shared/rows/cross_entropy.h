// Cross entropy of each row of C logits, and its first two derivatives. With smoothing s, p = softmax(x) and
// target = (1 - s) onehot(label) + s / C:
//
//   order 0   loss = logsumexp(x) - (1 - s) x[label] - s mean(x)
//   order 1   dx   = g (p - target)
//   order 2   the gradient of sum(u dx):  for x,  g p (u - sum(u p));  for g,  sum(u (p - target))
#pragma once

#include <cmath>
#include <cstdint>

#include "halfstep/kernels/shared/fault.h"
#include "halfstep/kernels/shared/rows/row_wise.h"

namespace halfstep::kernels {

struct CrossEntropy {
  RowShape shape = {};
  int order = 0;
  std::int64_t ignore_index = 0;
  double smoothing = 0;
  const std::int64_t* labels = nullptr;
  Fault* fault = nullptr;
  Rows x = {};
  Rows g = {};  ///< One column, like `per_row`.
  Rows u = {};
  Rows per_class = {};  ///< dx, or the gradient for x.
  Rows per_row = {};    ///< The loss, or the gradient for g.

  template <class T, template <class> class Team>
  HALFSTEP_SHARED void operator()(Team<T>& team, std::int64_t row) const {
    const std::int64_t label = labels[row];
    if (label == ignore_index || !fault->admits(Fault::Kind::label, label, shape.width)) {
      const T value = label == ignore_index ? T(0) : T(NAN);
      if (order != 0) team.write(per_class, row, [=](std::int64_t /*c*/) { return value; });
      if (order != 1) team.put(per_row, row, value);
      return;
    }
    const auto xs = team.read(x, row);
    const T largest = team.max([=](std::int64_t c) { return xs[c]; });
    const auto shifted = [=](std::int64_t c) { return xs[c] - largest; };
    // Without smoothing the mean must stay out of it: a masked logit of -inf would make 0 * inf.
    const T sum_of_shifted = order == 0 && smoothing > 0 ? team.sum(shifted) : 0;
    const auto exps = team.exp(shifted);
    const T total = team.sum([=](std::int64_t c) { return exps[c]; });
    const auto on_label = static_cast<T>(1 - smoothing);
    const auto on_all = static_cast<T>(smoothing / static_cast<double>(shape.width));
    if (order == 0) {
      const T of_label = detail::load<T>(x.data, x.dtype, row * shape.width + label) - largest;
      return team.put(per_row, row, std::log(total) - on_label * of_label - on_all * sum_of_shifted);
    }

    const T row_g = detail::load<T>(g.data, g.dtype, row);
    const auto p = [=](std::int64_t c) { return exps[c] / total; };
    // Columns are compared as 32-bit numbers, which lets the CPU keep its vectors full.
    const auto error = [=, chosen = static_cast<std::uint32_t>(label)](std::int64_t c) {
      return p(c) - (static_cast<std::uint32_t>(Team<T>::column(c)) == chosen ? on_label + on_all : on_all);
    };
    if (order == 1) return team.write(per_class, row, [=](std::int64_t c) { return row_g * error(c); });

    const auto us = team.read(u, row);
    const T expected = team.sum([=](std::int64_t c) { return us[c] * p(c); });
    team.put(per_row, row, team.sum([=](std::int64_t c) { return us[c] * error(c); }));
    team.write(per_class, row, [=](std::int64_t c) { return row_g * p(c) * (us[c] - expected); });
  }
};

}  // namespace halfstep::kernels
