#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/amp/mixed_precision.h"
#include "halfstep/optim/backward_graph.h"
#include "halfstep/optim/distributed/world.h"
#include "halfstep/optim/schedules.h"

namespace halfstep {

namespace detail {
struct OptimizerCore;
struct Slot;
class Step;
class StepStatus;
}  // namespace detail

namespace optim {

struct BackwardOptions {
  /// Multiplies the loss. For the mean over n micro-batches, give each 1 / n.
  double weight = 1;
  bool retain_graph = false;
  /// False says that more micro-batches follow before the step, so ranks need not average yet.
  bool last = true;
};

struct GroupOptions {
  /// Multiplies the optimizer's learning rate.
  double lr_factor = 1;
  /// By default, the optimizer's.
  std::optional<double> weight_decay = {};
};

/// What became of a step. Asking waits for the device.
class StepResult {
 public:
  explicit StepResult(std::shared_ptr<detail::StepStatus> status) : status_(std::move(status)) {}

  bool applied() const;
  /// Over all groups, before clipping.
  double grad_norm() const;
  /// The rate that it used, and the scale that the next step will.
  double lr() const;
  double loss_scale() const;
  /// The weighted sum of the micro-batches' losses. It is NaN for a bare `step()`, which sees none.
  double loss() const;
  /// AdaHessian's, after the step, and otherwise 0.
  double hessian_trace() const;
  double probe_scale() const;

 private:
  std::shared_ptr<detail::StepStatus> status_;
};

/// One parameter's share of a step.
struct Update {
  /// A tensor that lasts from step to step and is saved with the optimizer. It starts as zeros, is FP32 or wider, and
  /// has the parameter's shape unless another is given.
  Tensor state(const std::string& name, const std::optional<Shape>& shape = {}) const;

  /// `lr` as a scalar on the parameter's device, where a captured graph reads it anew at each step.
  Tensor lr_on_device() const;

  /// During the update, a 16-bit parameter holds its FP32 master, so small steps add up.
  Tensor parameter;
  /// True-valued, finite and clipped.
  Tensor gradient;
  /// With the schedule's and the group's factors.
  double lr;
  double weight_decay;
  /// The sum of `estimate_curvature` over the step's micro-batches. It is undefined in a step that has none.
  Tensor curvature;
  detail::Slot* slot;
  detail::OptimizerCore* core;
};

struct OptimizerOptions {
  /// For messages and saved state.
  std::string name = "Optimizer";
  double lr = 1e-3;
  double weight_decay = 0;
  double max_grad_norm = 0;
  /// For an optimizer that overrides `estimate_curvature`.
  std::optional<CurvatureOptions> curvature = {};
  /// Lets a `StepGraph` capture the update. That must then read no value from the device, and keep all that changes in
  /// `state`. It is also called for a step that is skipped, in which `assign` writes nothing.
  bool capturable = false;
};

/// Loss scaling, skipping, clipping, groups, schedules and saved state. A subclass adds the update:
///
///   struct SignSgd : hs::optim::Optimizer {
///     explicit SignSgd(const std::vector<hs::Tensor>& parameters)
///         : Optimizer(parameters, {.name = "SignSgd", .lr = 1e-3, .capturable = true}) {}
///
///     void update(const std::vector<hs::optim::Update>& updates) override {
///       for (const hs::optim::Update& u : updates) {
///         const hs::Tensor m = u.state("momentum");
///         hs::assign(m, 0.9 * m + 0.1 * u.gradient);
///         hs::assign(u.parameter, u.parameter - u.lr_on_device() * hs::sign(m));
///       }
///     }
///   };
///
/// An optimizer that is given a scaler always uses it. Otherwise it has its own, and uses that when a graph holds FP16.
class Optimizer {
 public:
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  virtual ~Optimizer();

  /// Adds the gradient of `loss` to this optimizer's parameters, and to no others.
  void backward(const Tensor& loss, const BackwardOptions& options = {});

  /// Updates the parameters that have gradients, and consumes those. If any is not finite, or their squares
  /// would not be, the step is skipped whole: weights, state, step count and schedule stay as they were. After 50 skips
  /// in a row it throws, with the likely cause.
  StepResult step();

  /// A whole step under `amp`'s autocast and scaler: `loss_of()`, `backward` and `step`. If the loss is not finite, or
  /// the gradients are not even at scale 1, `amp` recovers from the overflow and the step is taken again. If memory
  /// runs out, it is taken again with the model's `recompute` on. It waits for the device. If it throws, the weights,
  /// gradients and running statistics are as they were.
  StepResult step(const amp::MixedPrecision& amp, const std::function<Tensor()>& loss_of);
  /// The same for micro-batches, where `loss_of(i)` has `weights[i]`. One rank of several may have none.
  StepResult step(const amp::MixedPrecision& amp, const std::vector<double>& weights,
                  const std::function<Tensor(std::size_t)>& loss_of);

  /// Drops gradients without a step.
  void zero_grad();

  /// Gives every rank rank 0's parameters. From then on, gradients and curvatures become their means over the ranks
  /// during each `.last` backward pass, or else in `step`, and the ranks skip, scale and promote alike. All must take
  /// every step; one with no example calls only `step`. It does nothing in a world of one.
  void distribute(const World& world);

  void add_group(const std::vector<Tensor>& parameters, const GroupOptions& options = {});
  void set_lr(double lr);
  void set_schedule(Schedule schedule);
  /// As if it had been given to the constructor.
  void set_scaler(const amp::GradScaler& scaler);

  /// The learning rate of the next step, with the schedule's factor.
  double lr() const;
  /// Applied steps. It waits for the device.
  std::int64_t steps() const;
  amp::GradScaler scaler() const;

  /// A snapshot, with the scaler's state and the learning rate, but not the schedule or the other options.
  StateDict state_dict() const;
  /// It changes nothing if it throws. The parameters must be in the order that they had; where their values show
  /// otherwise, this or the next step throws.
  void load_state_dict(const StateDict& state);

 protected:
  Optimizer(const std::vector<Tensor>& parameters, const OptimizerOptions& options,
            const std::optional<amp::GradScaler>& scaler = {});

  /// Called for each applied step, with no tape and no autocast. Write new values with `assign`.
  virtual void update(const std::vector<Update>& updates) = 0;
  /// With `.curvature` among the options, it is called after each backward pass of a step that is due. It returns a
  /// tensor in the shape of each of the graph's parameters, which is linear in the loss, as z * Hz is.
  virtual std::vector<Tensor> estimate_curvature(const BackwardGraph& graph);

 public:
  /// For the library's own use.
  detail::OptimizerCore& core() const { return *core_; }
  /// From now on it and `amp` have one scaler.
  void join(const amp::MixedPrecision& amp, bool expects_autocast = false);

 private:
  friend class detail::Step;

  std::unique_ptr<detail::OptimizerCore> core_;
};

/// One backward pass for several optimizers of any kind, under the first one's scaler.
void backward(const Tensor& loss, const std::vector<std::reference_wrapper<Optimizer>>& optimizers,
              const BackwardOptions& options = {});

/// Scales the gradients down so that their joint norm is at most `max_norm`, and returns the norm that they had. It
/// leaves them alone if that is not finite.
Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm);

}  // namespace optim
}  // namespace halfstep
