#include "halfstep/optim/optimizer.h"

#include <algorithm>
#include <unordered_set>

#include "halfstep/amp/overflow/recovery.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::optim {

using namespace detail;

bool StepResult::applied() const { return status_->get().applied != 0; }
double StepResult::grad_norm() const { return status_->get().grad_norm; }
double StepResult::lr() const { return status_->get().lr; }
double StepResult::loss_scale() const { return status_->get().next_scale; }
double StepResult::loss() const { return status_->get().loss; }
double StepResult::hessian_trace() const { return status_->get().hessian_trace; }
double StepResult::probe_scale() const { return status_->get().probe_scale; }

Tensor Update::state(const std::string& name, const std::optional<Shape>& shape) const {
  return slot->state_tensor(name, shape.value_or(parameter.shape()), widened(parameter.dtype())).owners_handle();
}

Tensor Update::lr_on_device() const {
  core->reads_lr_on_device = true;
  return cast(core->step.field(offsetof(kernels::StepState, lr)) * slot->lr_factor, parameter.dtype());
}

Optimizer::Optimizer(const std::vector<Tensor>& parameters, const OptimizerOptions& options,
                     const std::optional<amp::GradScaler>& scaler)
    : core_(std::make_unique<OptimizerCore>(options, scaler)) {
  require_not_negative(options.name, "max_grad_norm", options.max_grad_norm);
  require(!parameters.empty(), "{}: it was given no parameters. Did the module's constructor add its layers?",
          options.name);
  set_lr(options.lr);
  add_group(parameters);
}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::add_group(const std::vector<Tensor>& parameters, const GroupOptions& options) {
  const std::string& name = core_->options.name;
  const double weight_decay = options.weight_decay.value_or(core_->options.weight_decay);
  require_not_negative(name, "lr_factor", options.lr_factor);
  require_not_negative(name, "weight_decay", weight_decay);
  std::unordered_set<const TensorImpl*> known;
  for (const Slot& slot : core_->slots) known.insert(&slot.parameter.impl());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& p = parameters[i];
    require(p.defined() && is_floating(p.dtype()), "{}: parameter {} is not a floating tensor", name, i);
    require((!p.requires_grad() || p.impl().edge.node->is_leaf()) && is_dense(p.shape(), p.strides()),
            "{}: parameter {}, of shape {}, is a result or a view of another tensor. Make it with "
            "clone(detach(t)).set_requires_grad(true).",
            name, i, p.shape());
    require(known.insert(&p.impl()).second, "{}: parameter {}, of shape {}, is given twice", name, i, p.shape());
  }
  ++core_->generation;
  for (const Tensor& parameter : parameters) {
    core_->slots.push_back({counted_as(&MemoryUse::weights, parameter), options.lr_factor, weight_decay});
  }
  distribute(core_->world());
}

void Optimizer::distribute(const World& world) {
  if (world.size() == 1) return;
  core_->reducer = std::make_unique<GradientReducer>(world, *core_);
  ++core_->generation;
}

std::vector<Tensor> Optimizer::estimate_curvature(const BackwardGraph& /*graph*/) {
  fail("{}: its options have .curvature, so it must override estimate_curvature", core_->options.name);
}

void Optimizer::zero_grad() {
  if (core_->reducer) core_->reducer->end_step();
  if (std::ranges::none_of(core_->slots, [](const Slot& slot) { return slot.parameter.grad().defined(); })) return;
  for (Slot& slot : core_->slots) slot.drop_gradient();
  Scaler& own = core_->scaler.impl();
  own.end_step();
  if (Scaler& used = core_->pass_scaler.impl(); &used != &own) used.end_step();
  if (core_->curvature) core_->curvature->scaler.impl().end_step();
}

void Optimizer::set_lr(double lr) {
  require_not_negative(core_->options.name, "lr", lr);
  core_->options.lr = lr;
}

void Optimizer::set_schedule(Schedule schedule) { core_->schedule = std::move(schedule); }

void Optimizer::set_scaler(const amp::GradScaler& scaler) {
  core_->use_scaler(scaler);
  core_->was_given_scaler = true;
}

void Optimizer::join(const amp::MixedPrecision& amp, bool expects_autocast) {
  if (expects_autocast) core_->expects_autocast = is_16_bit(amp.dtype());
  OverflowRecovery& recovery = amp.impl();
  const Scaler& own = core_->scaler.impl();
  if (&own == &recovery.scaler.impl()) return;
  if (core_->was_given_scaler) {
    require(recovery.options.scaler.value_or(own.options()) == own.options(),
            "{}: it was given a scaler, and amp::initialize was given other options for one, so one of them would be "
            "ignored. Leave out .scaler, or call optimizer.set_scaler(amp.scaler()).",
            core_->options.name);
    recovery.scaler = core_->scaler;
    return;
  }
  recovery.scaler.impl().take_over_from(own);
  core_->use_scaler(recovery.scaler);
}

double Optimizer::lr() const {
  const double factor = core_->schedule ? core_->schedule(steps()) : 1;
  if (!(factor >= 0 && std::isfinite(factor))) {
    fail("{}: the schedule must give a factor of 0 or more, got {} at step {}", core_->options.name, factor, steps());
  }
  return core_->options.lr * factor;
}

std::int64_t Optimizer::steps() const { return static_cast<std::int64_t>(core_->latest->get().steps); }
amp::GradScaler Optimizer::scaler() const { return core_->scaler; }

Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm) {
  require(max_norm > 0, "clip_grad_norm: max_norm must be above 0, got {}", max_norm);
  const ContextGuard plain({.recording = false});
  std::vector<Tensor> gradients;
  for (const Tensor& parameter : parameters) {
    if (!parameter.grad().defined()) continue;
    gradients.push_back(parameter.grad());
    require(parameter.device() == gradients[0].device(),
            "clip_grad_norm: the parameters must be on one device, got {} and {}", gradients[0].device(),
            parameter.device());
  }
  require(!gradients.empty(),
          "clip_grad_norm: none of the {} parameters has a gradient. Call it between backward and step.",
          parameters.size());
  Tensor norm = sqrt(sum_of_squares(gradients, gradients[0].device()));
  const Tensor factor = where(logical_and(isfinite(norm), norm > max_norm), max_norm / norm, 1);
  scale_all(gradients, factor);
  for (const Tensor& gradient : gradients) gradient.impl().storage->mark_written();
  return norm;
}

}  // namespace halfstep::optim
