// Cross entropy of each row of (rows, C) logits, with smoothing s:
//
//   loss = logsumexp(x) - (1 - s) x[label] - s mean(x)
//   dx   = g (softmax(x) - (1 - s) onehot(label) - s / C)
#pragma once

#include <cmath>
#include <cstdint>

#include "halfstep/core/element.h"
#include "halfstep/kernels/shared/fault.h"

namespace halfstep::kernels {

/// Logits and their gradient are dense and have `dtype`. What is per row has its widened type, T below.
struct CrossEntropy {
  DType dtype = DType::float32;
  std::int64_t rows = 0;
  std::int64_t classes = 0;
  std::int64_t ignore_index = 0;
  double smoothing = 0;
  const void* logits = nullptr;
  const std::int64_t* labels = nullptr;
  Fault* fault = nullptr;

  void* losses = nullptr;    ///< The forward pass's result.
  const void* g = nullptr;   ///< Given in the backward pass alone.
  void* gradient = nullptr;  ///< The backward pass's result.

  /// What both passes need of a row.
  template <class T>
  struct Row {
    T largest;
    T sum_exp;  ///< Of x - largest.
    T sum;      ///< Of x - largest.
  };

  template <class T>
  HALFSTEP_SHARED T loss(std::int64_t row, const Row<T>& summary) const {
    const std::int64_t label = labels[row];
    if (label == ignore_index) return 0;
    if (!fault->admits(Fault::Kind::label, label, classes)) return NAN;
    const auto s = static_cast<T>(smoothing);
    const T chosen = detail::load<T>(logits, dtype, row * classes + label) - summary.largest;
    // Without smoothing the mean must stay out of it: a masked logit of -inf would make 0 * inf.
    return std::log(summary.sum_exp) - (1 - s) * chosen - (s > 0 ? s * summary.sum / static_cast<T>(classes) : 0);
  }

  /// `exp` is that of the logit less the row's largest.
  template <class T>
  HALFSTEP_SHARED T derivative(std::int64_t label, std::int64_t c, T exp, T sum_exp, T row_g) const {
    const auto s = static_cast<T>(smoothing);
    const T target = (c == label ? 1 - s : 0) + s / static_cast<T>(classes);
    return label == ignore_index ? 0 : row_g * (exp / sum_exp - target);
  }
};

}  // namespace halfstep::kernels
