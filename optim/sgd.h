#pragma once

#include <optional>
#include <vector>

#include "halfstep/optim/optimizer.h"

namespace halfstep::optim {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  double max_grad_norm = 0;
  /// BF16 gradients and 8-bit momentum.
  bool lean = false;
};

///   g = gradient + weight_decay w      v = momentum v + (1 - dampening) g, or just g the first time
///   w = w - lr (nesterov ? g + momentum v : v)
class SGD final : public Optimizer {
 public:
  explicit SGD(const std::vector<Tensor>& parameters, const SGDOptions& options = {},
               const std::optional<amp::GradScaler>& scaler = {});

 private:
  void update(const std::vector<Update>& updates) override;

  SGDOptions options_;
};

}  // namespace halfstep::optim
