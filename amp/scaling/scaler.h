// The scaler behind amp::GradScaler and every optimizer. Its rules are in kernels/shared/scaling.h.
#pragma once

#include <string>
#include <vector>

#include "halfstep/amp/scaling/device_struct.h"
#include "halfstep/amp/scaling/grad_scaler.h"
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
  /// By default, where the pass needs it. The scale is then left out.
  std::optional<bool> scales_each_op = {};
  /// For a probe: the lift of the pass that it differentiates. Any other pass with a dynamic scale finds its own.
  Tensor lift = {};
  /// The `state_tensor` of the scaler of a probe that will differentiate this pass.
  Tensor probe = {};
  /// As in `PassOptions`, with the scalar that makes the gradient true-valued.
  std::function<void(const Node& target, const Tensor& scaled, const Tensor& inverse)> on_complete = {};
  /// Large gradients come out in BF16.
  bool lean = false;
  /// Is given each true-valued gradient as soon as there is one, and may replace it. Not under `create_graph`.
  std::function<void(std::size_t target, Tensor& gradient)> on_unscaled = {};
};

struct ScaledGradients {
  /// True-valued, in their `gradient_dtype`.
  std::vector<Tensor> gradients;
  /// A scalar: what they were multiplied by on their way, beside the scale.
  Tensor lift;
};

class Scaler {
 public:
  explicit Scaler(const amp::GradScalerOptions& options);

  const amp::GradScalerOptions& options() const { return options_; }
  bool enabled() const { return options_.enabled; }

  ScaledGradients run(Pass& pass, ScaledRun run);

  /// While an optimizer is attached, it says when a step ends. Otherwise every pass is a step.
  void attach() { ++optimizers_; }
  void detach() { --optimizers_; }
  void end_step();

  const kernels::ScalerState* state_on(Device device) { return state_.on(device); }
  Tensor state_tensor(Device device) { return state_.on(device), state_.values(); }
  kernels::ScalerState read() const { return state_.read(); }
  void write(const kernels::ScalerState& state);

  void set_scale(double scale);
  /// For a scaler that replaces `old` in an optimizer. It goes on from what that has learned or loaded, unless it has
  /// learned something itself for another optimizer.
  void take_over_from(const Scaler& old);

  void save(StateDict& state, const std::string& prefix) const;
  /// What `write` needs in order to load a saved state. It throws if that is not valid.
  kernels::ScalerState parse(const StateDict& state, const std::string& prefix) const;

 private:
  amp::GradScalerOptions options_;
  DeviceStruct<kernels::ScalerState> state_;
  int optimizers_ = 0;
  bool is_fresh_ = true;
};

/// A saved scalar that is finite and not negative. It throws if `key` holds none.
double saved_number(const StateDict& state, const std::string& key);
Tensor number_to_save(double value);

}  // namespace halfstep::detail
