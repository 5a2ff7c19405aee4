// The curvature of a loss. Its Hessian is far too large to hold, but a product with it costs two backward passes, and
// all that is here is made of such products.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "halfstep/amp/autocast/policy.h"
#include "halfstep/core/tensor.h"

namespace halfstep {
namespace detail {
class HessianProducts;
}

namespace curvature {

struct HessianOptions {
  /// The loss is the mean of `loss_of(i)` over so many.
  std::int64_t batches = 1;
  /// Of the Autocast that the loss runs under. In FP16 each op finds a scale of its own.
  DType dtype = float32;
  amp::Policy policy = {};
  /// Each batch's share of the loss, if they are not equal.
  std::vector<double> weights = {};
  /// Of the random vectors.
  std::uint64_t seed = 0;
  /// Called after each product with one batch, as to show progress.
  std::function<void()> on_product = {};
};

struct EigenOptions {
  /// The lowest in place of the highest, starting with the most negative.
  bool lowest = false;
  /// An estimate has converged when its residual is this share of its value, or of a tenth of the largest magnitude.
  double tolerance = 0.01;
  /// For each eigenvalue.
  std::int64_t max_products = 100;
  /// False leaves `vector` empty, which for a large model saves running the last estimate's products again.
  bool vectors = true;
};

struct Eigenpair {
  double value = 0;
  /// The norm of H v - value v. Some eigenvalue lies within it, and usually far nearer.
  double residual = 0;
  bool converged = false;
  /// Of norm 1, with a tensor for each parameter.
  std::vector<Tensor> vector = {};
};

struct TraceOptions {
  std::int64_t probes = 32;
};

struct Estimate {
  double value = 0;
  double standard_error = 0;
};

struct Trace : Estimate {
  std::vector<Estimate> by_parameter = {};
};

struct DensityOptions {
  std::int64_t probes = 2;
  /// Products for each probe. They resolve about as many peaks.
  std::int64_t steps = 30;
};

/// The spectrum as a few points. Each has the share of all eigenvalues that lie near it, and the shares add up to 1.
struct Density {
  /// With each point spread into a Gaussian of this width.
  double at(double eigenvalue, double width) const;

  std::vector<double> eigenvalues;
  std::vector<double> shares;
};

/// It calls `loss_of` many times, and always with the random numbers that the thread had when it was made, so dropout
/// is one fixed mask. It changes no gradient, running statistic or random state, and holds one batch's graph at a time.
/// Frozen parameters count as constants. A loss or a product that is not finite throws `NotFinite`.
class Hessian {
 public:
  using LossOf = std::function<Tensor(std::int64_t batch)>;

  Hessian(const std::vector<Tensor>& parameters, LossOf loss_of, const HessianOptions& options = {});

  /// Each list has a tensor for each parameter. The results are FP32 or wider.
  std::vector<Tensor> times(const std::vector<Tensor>& vectors) const;

  /// By Lanczos's method, largest first, and each as often as it is repeated. It throws, with the residual, if one has
  /// not converged.
  std::vector<double> top_eigenvalues(std::int64_t count, EigenOptions options = {}) const;
  /// The same with their vectors. Here one that has not converged only says so.
  std::vector<Eigenpair> top_eigenpairs(std::int64_t count, const EigenOptions& options = {}) const;

  /// Hutchinson's: the mean of z' H z over vectors of random signs.
  Trace trace(const TraceOptions& options = {}) const;

  /// By stochastic Lanczos quadrature (Ghorbani et al., arXiv 1901.10159).
  Density density(const DensityOptions& options = {}) const;

 private:
  std::shared_ptr<const detail::HessianProducts> products_;
};

}  // namespace curvature
}  // namespace halfstep
