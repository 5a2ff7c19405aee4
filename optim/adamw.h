#pragma once

#include <optional>
#include <vector>

#include "halfstep/optim/optimizer.h"

namespace halfstep::optim {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  double max_grad_norm = 0;
  /// BF16 gradients and 8-bit moments, for about half the memory.
  bool lean = false;
};

///   m = b1 m + (1 - b1) g      v = b2 v + (1 - b2) g^2
///   w = w - lr (m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay w)
class AdamW final : public Optimizer {
 public:
  explicit AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options = {},
                 const std::optional<amp::GradScaler>& scaler = {});

 private:
  void update(const std::vector<Update>& updates) override;

  AdamWOptions options_;
};

}  // namespace halfstep::optim
