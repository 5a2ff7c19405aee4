#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "halfstep/autograd/grad.h"

namespace halfstep {

namespace detail {
class Scaler;
}

namespace amp {

struct GradScalerOptions {
  bool enabled = true;
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  /// Clean optimizer steps in a row before the scale grows; clean passes, if no optimizer has this scaler.
  std::int64_t growth_interval = 2000;
  double min_scale = 0x1p-10;
  double max_scale = 0x1p24;

  friend bool operator==(const GradScalerOptions&, const GradScalerOptions&) = default;
};

/// Keeps FP16 gradients from underflowing. It seeds a backward pass with its scale and divides that out, in FP32,
/// before the pass returns, so a scaled gradient is never handed out and there is nothing to unscale or update.
/// A pass with `create_graph`, and one that differentiates its result, instead measure a scale for each FP16 op.
///
/// Gradients that overflow lower the scale, and come back not finite: optimizers, `assign` and `clip_grad_norm` all
/// refuse them. A loss that is not finite gives NaN gradients and leaves the scale alone. Copies share their state.
class GradScaler {
 public:
  GradScaler() : GradScaler(GradScalerOptions()) {}
  explicit GradScaler(const GradScalerOptions& options);

  void backward(const Tensor& loss, const BackwardOptions& options = {}) const;
  std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                           const GradOptions& options = {}) const;
  std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                           const GradOptions& options = {}) const;

  /// 1 if it is not enabled. It waits for the device.
  double loss_scale() const;

  StateDict state_dict() const;
  void load_state_dict(const StateDict& state) const;

  /// For the library's own use.
  detail::Scaler& impl() const { return *impl_; }

 private:
  std::shared_ptr<detail::Scaler> impl_;
};

}  // namespace amp
}  // namespace halfstep
