// Batch norm and its first two derivatives. All three have one form, over a (rows, C) matrix:
//
//   1. sum a few products down each channel;
//   2. from the sums, `solve` for that channel's small results and coefficients;
//   3. write each large result as a linear combination of the inputs.
//
// With d = x - mean, r = 1 / sqrt(variance + eps), xh = d r, and E the mean over rows:
//
//   order 0   y  = gamma xh + beta
//   order 1   dx = gamma r (g - E g - xh p), with p = E(g xh);  dgamma = rows p;  dbeta = rows E g
//   order 2   the gradient of  sum(u dx) + a dgamma + b dbeta,  with q = E(u xh) and A = E(u g) - E u E g - q p:
//             for gamma   rows r A
//             for g       gamma r (u - E u - xh q) + a xh + b
//             for x       (a - gamma r q) r (g - E g - xh p) - gamma r^2 (A xh + p (u - E u - xh q))
//
// A tail may follow: relu(y + addend). The derivatives then see g only where that result, the gate, is above 0. Order 1
// can write that part of g, which is the addend's gradient, and order 2 takes its cotangent as its own addend.
#pragma once

#include <cmath>
#include <cstdint>

#include "halfstep/core/element.h"

namespace halfstep::kernels {

/// The large tensors have `dtype`. Those with a value for each channel have its widened type, T below.
struct BatchNorm {
  int order = 0;
  /// Otherwise `mean` and `variance` are given constants, and the order is 0 or 1.
  bool training = true;
  DType dtype = DType::float32;
  std::int64_t rows = 0;
  std::int64_t channels = 0;
  double eps = 0;

  const void* inputs[3] = {};  ///< x, g, u: as many as order + 1.
  void* outputs[2] = {};       ///< y; or dx and perhaps the gated g; or the gradients for x and g.
  bool rectifies = false;
  const void* addend = nullptr;
  const void* gate = nullptr;  ///< Given if it rectifies, at the orders above 0.
  /// May be null. A bit for each element of the gate, which order 0 writes and the others read in its place.
  std::uint8_t* gate_bits = nullptr;
  const void* gamma = nullptr;
  const void* beta = nullptr;
  void* mean = nullptr;      ///< Written by order 0 in training, and otherwise read.
  void* variance = nullptr;  ///< Likewise. It is the biased one.
  const void* a = nullptr;
  const void* b = nullptr;
  void* dgamma = nullptr;
  void* dbeta = nullptr;
};

template <int Order, class T>
struct BatchNormPass {
  static constexpr int inputs = Order + 1;
  static constexpr int outputs = Order == 2 ? 2 : 1;
  static constexpr int sums = Order == 2 ? 5 : 2;
  /// Each output has a constant, then a factor for each input.
  static constexpr int coefficients = outputs * (inputs + 1);

  /// What is subtracted from x in step 1. Before the mean is known, the first row stands in for it: summing the
  /// squares of x itself would lose a small variance beside a large mean.
  HALFSTEP_SHARED static T centre(const BatchNorm& job, std::int64_t c) {
    return Order == 0 ? detail::load<T>(job.inputs[0], job.dtype, c) : static_cast<const T*>(job.mean)[c];
  }

  /// Term `k` of step 1.
  HALFSTEP_SHARED static T term(int k, T d, T g, T u) {
    if (Order == 0) return k == 0 ? d : d * d;
    if (k < 2) return k == 0 ? g : g * d;
    return k == 2 ? u : (k == 3 ? u * d : u * g);
  }

  /// Step 2. `table` is (coefficients, C).
  HALFSTEP_SHARED static void solve(const BatchNorm& job, std::int64_t c, const double* totals, T* table) {
    const auto read = [&](const void* values) { return static_cast<double>(static_cast<const T*>(values)[c]); };
    const auto write = [&](void* values, double value) { static_cast<T*>(values)[c] = static_cast<T>(value); };
    const auto set = [&](int k, double value) { table[k * job.channels + c] = static_cast<T>(value); };
    const auto rows = static_cast<double>(job.rows);

    if (Order == 0 && job.training) {
      const double shift = totals[0] / rows;
      const double variance = totals[1] / rows - shift * shift;
      write(job.mean, centre(job, c) + shift);
      write(job.variance, variance < 0 ? 0 : variance);
    }
    const double r = 1 / std::sqrt(read(job.variance) + job.eps);
    const double gain = read(job.gamma) * r;

    if constexpr (Order == 0) {
      set(0, read(job.beta));
      set(1, gain);
    } else if constexpr (Order == 1) {
      write(job.dbeta, totals[0]);
      write(job.dgamma, totals[1] * r);
      set(0, job.training ? -gain * totals[0] / rows : 0);
      set(1, job.training ? -gain * r * r * totals[1] / rows : 0);
      set(2, gain);
    } else {
      const double mean_g = totals[0] / rows;
      const double mean_u = totals[2] / rows;
      const double p = r * totals[1] / rows;
      const double q = r * totals[3] / rows;
      const double excess = totals[4] / rows - mean_u * mean_g - q * p;  // A
      const double of_g = (read(job.a) - gain * q) * r;
      const double of_u = -gain * r * p;
      write(job.dgamma, rows * r * excess);
      set(0, -of_g * mean_g - of_u * mean_u);
      set(1, -r * (of_g * p + of_u * q + gain * r * excess));
      set(2, of_g);
      set(3, of_u);
      set(4, read(job.b) - gain * mean_u);
      set(5, of_g);
      set(6, 0);
      set(7, gain);
    }
  }

  /// Step 3, for one element of output `j`. `column` points at its channel in the table.
  HALFSTEP_SHARED static T combine(int j, const T* column, std::int64_t channels, T d, T g, T u) {
    const T* own = column + std::int64_t{j} * (inputs + 1) * channels;
    T value = own[0] + own[channels] * d;
    if (Order > 0) value += own[2 * channels] * g;
    if (Order > 1) value += own[3 * channels] * u;
    return value;
  }

  /// Whether output `j` gets the addend, and then goes through the tail.
  HALFSTEP_SHARED static constexpr bool has_tail(int j) { return Order != 1 && j == outputs - 1; }

  HALFSTEP_SHARED static T through_tail(bool rectifies, T value, T gate) {
    return rectifies && (Order == 0 ? value : gate) <= 0 ? 0 : value;
  }
};

/// Calls `visitor(BatchNormPass<order, T>(), stored)`, where `stored` has the type of the large tensors' elements.
template <class Visitor>
void visit_pass(const BatchNorm& job, const Visitor& visitor) {
  detail::visit_floating(job.dtype, [&](auto stored) {
    using T = detail::Wide<decltype(stored)>;
    if (job.order == 0) return visitor(BatchNormPass<0, T>(), stored);
    if (job.order == 1) return visitor(BatchNormPass<1, T>(), stored);
    return visitor(BatchNormPass<2, T>(), stored);
  });
}

/// Moves the running statistics towards a batch's, unless any of those is not finite or it is vetoed.
struct RunningStatistics {
  DType dtype;
  std::int64_t channels;
  std::int64_t rows;
  double momentum;
  const void* mean;
  const void* variance;
  void* running_mean;
  void* running_variance;
  std::int64_t* batches;  ///< May be null.
  const double* veto;     ///< Likewise.

  HALFSTEP_SHARED bool is_fit(std::int64_t c) const {
    return (veto == nullptr || *veto == 0) &&
           std::isfinite(detail::load<double>(mean, dtype, c) + detail::load<double>(variance, dtype, c));
  }

  HALFSTEP_SHARED void update(std::int64_t c) const {
    const auto blend = [&](void* running, double value) {
      detail::store(running, dtype, c, (1 - momentum) * detail::load<double>(running, dtype, c) + momentum * value);
    };
    const double unbias = static_cast<double>(rows) / static_cast<double>(rows - 1);
    blend(running_mean, detail::load<double>(mean, dtype, c));
    blend(running_variance, detail::load<double>(variance, dtype, c) * unbias);
    if (c == 0 && batches != nullptr) ++*batches;
  }
};

}  // namespace halfstep::kernels
