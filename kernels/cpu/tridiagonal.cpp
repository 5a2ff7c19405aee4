#include "halfstep/kernels/cpu/tridiagonal.h"

#include <Eigen/Eigenvalues>

#include "halfstep/core/check.h"

namespace halfstep::detail {

std::vector<RitzPair> solve_tridiagonal(const std::vector<double>& alpha, const std::vector<double>& beta) {
  const Eigen::Map<const Eigen::VectorXd> diagonal(alpha.data(), std::ssize(alpha));
  const Eigen::Map<const Eigen::VectorXd> beside(beta.data(), std::ssize(beta));
  // The solver's test of convergence assumes entries near 1.
  const double size = std::max({diagonal.lpNorm<Eigen::Infinity>(), beside.lpNorm<Eigen::Infinity>(), 1e-300});
  Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver;
  solver.computeFromTridiagonal(diagonal / size, beside / size);
  require(solver.info() == Eigen::Success, "Hessian: the eigenvalues of Lanczos's matrix did not converge");
  std::vector<RitzPair> pairs;
  for (Eigen::Index i = 0; i < diagonal.size(); ++i) {
    const double* column = solver.eigenvectors().col(i).data();
    pairs.push_back({solver.eigenvalues()[i] * size, {column, column + diagonal.size()}});
  }
  return pairs;
}

}  // namespace halfstep::detail
