// Ops along dimensions. Floating values are accumulated in FP64 and rounded once.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// One dimension or several. None means all of them.
struct Dims {
  Dims() = default;
  Dims(std::int64_t dim) : list{dim} {}
  Dims(std::initializer_list<std::int64_t> dims) : list(dims) {}
  Dims(const Shape& dims) : list(dims) {}

  Shape list;
};

struct ReduceOptions {
  /// Leaves the reduced dimensions in the result, with size 1.
  bool keepdim = false;
};

struct VarOptions {
  /// The sum of squares is divided by the count less this.
  double correction = 1;
  bool keepdim = false;
};

struct NormOptions {
  /// Above 0. Infinity gives the largest magnitude.
  double p = 2;
  bool keepdim = false;
};

/// Integers and booleans sum to int64.
Tensor sum(const Tensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
Tensor mean(const Tensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
Tensor var(const Tensor& x, const Dims& dims = {}, const VarOptions& options = {});
/// (sum of |x|^p)^(1 / p). The gradient for an element that is 0 is 0.
Tensor norm(const Tensor& x, const Dims& dims = {}, const NormOptions& options = {});

// These pass NaN on. Equal extremes share the gradient.
Tensor amax(const Tensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
Tensor amin(const Tensor& x, const Dims& dims = {}, const ReduceOptions& options = {});

/// Whether any element, or every one, is not zero.
Tensor any(const Tensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
Tensor all(const Tensor& x, const Dims& dims = {}, const ReduceOptions& options = {});

/// Integers and booleans sum to int64.
Tensor cumsum(const Tensor& x, std::int64_t dim);

Tensor logsumexp(const Tensor& x, const Dims& dims = {}, const ReduceOptions& options = {});
Tensor softmax(const Tensor& x, std::int64_t dim);
Tensor log_softmax(const Tensor& x, std::int64_t dim);

namespace detail {

/// The plain twin of `softmax` and `log_softmax`, with a result of `dtype`.
Tensor plain_softmax(const Tensor& x, std::int64_t dim, bool is_log, DType dtype);

/// Undoes a broadcast from `shape`, by summing, and gives `dtype`.
Tensor sum_to(const Tensor& x, const Shape& shape, DType dtype);

}  // namespace detail
}  // namespace halfstep
