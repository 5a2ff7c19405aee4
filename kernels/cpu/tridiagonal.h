// The eigenvalues of a small symmetric tridiagonal matrix, for Lanczos's method.
#pragma once

#include <vector>

namespace halfstep::detail {

/// An eigenvalue of the tridiagonal matrix, with its vector in Lanczos's basis.
struct RitzPair {
  double value;
  std::vector<double> coordinates;
};

/// Lowest first. `alpha` is the diagonal, and `beta`, which is one shorter, lies beside it.
std::vector<RitzPair> solve_tridiagonal(const std::vector<double>& alpha, const std::vector<double>& beta);

}  // namespace halfstep::detail
