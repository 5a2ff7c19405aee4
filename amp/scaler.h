// The scaler behind amp::GradScaler and every optimizer. Its rules are in kernels/shared/scaling.h.
#pragma once

#include <string>
#include <vector>

#include "halfstep/amp/device_struct.h"
#include "halfstep/amp/grad_scaler.h"
#include "halfstep/autograd/engine.h"

namespace halfstep::detail {

struct ScaledRun {
  std::vector<Tensor> grad_outputs = {};
  /// Multiplies the outputs.
  double weight = 1;
  /// False runs the pass at scale 1, and lets it change nothing.
  bool scaled = true;
  bool create_graph = false;
  bool retain_graph = false;
  /// If defined, the scale is at most `limit_factor` times this scalar.
  Tensor limit = {};
  double limit_factor = 1;
  /// As `Pass::OnComplete`, with the scalar that makes the gradient true-valued.
  std::function<void(const Node& target, const Tensor& scaled, const Tensor& inverse)> on_complete = {};
};

class Scaler {
 public:
  explicit Scaler(const amp::GradScalerOptions& options);

  const amp::GradScalerOptions& options() const { return options_; }
  bool enabled() const { return options_.enabled; }

  /// Runs `pass`, and returns true-valued gradients in FP32 or wider.
  std::vector<Tensor> run(Pass& pass, ScaledRun run);

  /// While an optimizer is attached, it says when a step ends. Otherwise every pass is a step.
  void attach() { ++optimizers_; }
  void detach() { --optimizers_; }
  void end_step();

  const kernels::ScalerState* state_on(Device device) { return state_.on(device); }
  Tensor scale_on(Device device);
  kernels::ScalerState read() const { return state_.read(); }
  void write(const kernels::ScalerState& state) { state_.write(state); }

  void set_scale(double scale);

  void save(StateDict& state, const std::string& prefix) const;
  /// What `write` needs in order to load a saved state. It throws if that is not valid.
  kernels::ScalerState parse(const StateDict& state, const std::string& prefix) const;

 private:
  amp::GradScalerOptions options_;
  DeviceStruct<kernels::ScalerState> state_;
  int optimizers_ = 0;
};

/// A saved scalar that is finite and not negative. It throws if `key` holds none.
double saved_number(const StateDict& state, const std::string& key);
Tensor number_to_save(double value);

}  // namespace halfstep::detail
