#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "halfstep/optim/optimizer.h"

namespace halfstep::optim {

struct AdaHessianOptions {
  double lr = 0.15;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-4;
  double weight_decay = 0;
  /// k below: 1 is like Newton's method, and 0 like momentum.
  double hessian_power = 1;
  /// A matrix's blocks are runs of this many elements. A convolution's are its kernel windows, and a vector has none.
  std::int64_t block_size = 1;
  /// Probes in each backward pass.
  std::int64_t probes = 1;
  /// Only every so many steps probes. The others cost what AdamW's do.
  std::int64_t update_every = 1;
  double max_grad_norm = 0;
  /// A step moves no weight by more than `lr` times this. Without a bound, one with no curvature moves by lr m / eps.
  double max_update = 2;
  /// BF16 gradients and curvatures, and 8-bit moments.
  bool lean = false;
};

/// AdamW with the Hessian's diagonal in place of the gradient in v (Yao et al., arXiv 2006.00719). Its `backward` also
/// measures z * Hz, for a probe z of random signs.
///
///   D = max(block mean of |z * Hz|, block mean of |g| / max_update - eps)
///   m = b1 m + (1 - b1) g      v = b2 v + (1 - b2) D^2
///   w = w - lr (clamp(m / (1 - b1^t) / ((v / (1 - b2^t))^(k/2) + eps), +-max_update) + weight_decay w)
///
/// `max_update` is our addition. Where the curvature is small beside the gradient, it makes the step Adam's.
class AdaHessian final : public Optimizer {
 public:
  explicit AdaHessian(const std::vector<Tensor>& parameters, const AdaHessianOptions& options = {},
                      const std::optional<amp::GradScaler>& scaler = {});

  /// The sum of z * Hz in the latest applied step that probed, and 0 before one. These wait for the device.
  double hessian_trace() const;
  double hessian_trace(const Tensor& parameter) const;
  /// Its moving average, over about a hundred steps.
  double mean_hessian_trace(const Tensor& parameter) const;

  /// Between `backward` and `step`, z * Hz for a parameter. It is undefined if no probe was due or none reached it.
  Tensor hessian_diagonal(const Tensor& parameter) const;

  /// The scaler of the second backward pass.
  amp::GradScaler probe_scaler() const;

 private:
  std::vector<Tensor> estimate_curvature(const BackwardGraph& graph) override;
  void update(const std::vector<Update>& updates) override;

  AdaHessianOptions options_;
};

}  // namespace halfstep::optim
