#pragma once

#include "halfstep/amp/scaling/grad_scaler.h"
#include "halfstep/core/random.h"
#include "halfstep/optim/hessian/hessian.h"
#include "halfstep/optim/hessian/vectors.h"

namespace halfstep::detail {

/// Hessian-vector products, in the space of the trainable parameters.
class HessianProducts {
 public:
  HessianProducts(const std::vector<Tensor>& parameters, curvature::Hessian::LossOf loss_of,
                  const curvature::HessianOptions& options);

  /// One batch's gradient, on the tape. H v is the gradient of (that . v).
  class Graph {
   public:
    Graph(const HessianProducts& all, std::int64_t batch);
    /// With the batch's share.
    WeightVector times(const WeightVector& v) const;

   private:
    const HessianProducts& all_;
    std::int64_t batch_;
    amp::GradScaler scaler_;
    std::vector<Tensor> gradients_;
  };

  /// Multiplies by the whole Hessian. If there is only one batch, it keeps that one's graph for as long as it lives.
  std::function<WeightVector(const WeightVector&)> multiplier() const;

  /// Uniform numbers around 0, or else signs, which depend only on `number` and the seed.
  WeightVector random_vector(std::int64_t number, bool of_signs) const;

  /// With zeros for the frozen parameters.
  std::vector<Tensor> for_all_parameters(const WeightVector& v) const;

  std::vector<Tensor> parameters;
  std::vector<Tensor> trainable;
  /// Of each of those among the parameters.
  std::vector<std::size_t> places;
  std::int64_t dimensions = 0;
  curvature::HessianOptions options;

 private:
  curvature::Hessian::LossOf loss_of_;
  RngState start_ = rng_state();
};

}  // namespace halfstep::detail
