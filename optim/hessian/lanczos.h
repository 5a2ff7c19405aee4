// Lanczos's method. From a vector q0, each product with H gives the next of an orthonormal basis:
//
//   H q[j] = beta[j - 1] q[j - 1] + alpha[j] q[j] + beta[j] q[j + 1]
//
// In that basis H is a small tridiagonal matrix, whose extreme eigenvalues near H's after a few steps.
#pragma once

#include <functional>

#include "halfstep/kernels/cpu/tridiagonal.h"
#include "halfstep/optim/hessian/vectors.h"

namespace halfstep::detail {

class Lanczos {
 public:
  using Multiplier = std::function<WeightVector(const WeightVector&)>;

  /// It stays orthogonal to `known`, which are unit vectors. So it finds what lies below them, even an equal
  /// eigenvalue.
  Lanczos(const Multiplier& multiply, std::function<WeightVector()> start, const std::vector<WeightVector>& known,
          std::int64_t dimensions);

  /// One product.
  void step();
  std::int64_t steps() const { return std::ssize(alpha_); }
  /// The basis spans all that the start leads to, so its eigenvalues are exact.
  bool is_exhausted() const;

  std::vector<RitzPair> pairs() const { return solve_tridiagonal(alpha_, {beta_.begin(), beta_.end() - 1}); }
  double residual_of(const RitzPair& pair) const { return std::abs(beta_.back() * pair.coordinates.back()); }
  /// Of norm 1. If the basis was too large to keep, it takes the products again. No step can follow.
  WeightVector vector_of(const RitzPair& pair);

 private:
  void restart();

  const Multiplier& multiply_;
  std::function<WeightVector()> start_;
  const std::vector<WeightVector>& known_;
  std::int64_t dimensions_;
  std::vector<double> alpha_;
  std::vector<double> beta_;
  /// All of it, or else its last two vectors.
  std::vector<WeightVector> basis_;
  /// The next vector, times the last beta.
  WeightVector rest_;
};

}  // namespace halfstep::detail
