#include "halfstep/optim/optimizer.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "halfstep/amp/master_weights.h"
#include "halfstep/amp/mender.h"
#include "halfstep/autograd/context.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/weight_cache.h"
#include "halfstep/core/capture.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep {
namespace detail {

OptimizerCore::OptimizerCore(optim::OptimizerOptions options, const std::optional<amp::GradScaler>& given)
    : options(std::move(options)),
      scaler(given ? *given : amp::GradScaler()),
      was_given_scaler(given),
      always_scales(given),
      pass_scaler(scaler) {
  scaler.impl().attach();
}

void OptimizerCore::note_written(const Slot& slot) {
  slot.parameter.impl().storage->mark_written();
  if (!slot.copy.defined()) return;
  slot.copy.impl().storage->mark_written();
  offer_cast(slot.parameter, slot.copy);
}

void OptimizerCore::use_scaler(const amp::GradScaler& other) {
  other.impl().attach();
  scaler.impl().detach();
  scaler = pass_scaler = other;
  always_scales = true;
  ++generation;
}

Tensor Slot::state_tensor(const std::string& name, const Shape& shape, DType dtype) {
  const Shape strides = shape == parameter.shape() ? parameter.strides() : contiguous_strides(shape);
  const auto found = state.find(name);
  if (found == state.end()) return state[name] = zeros_with_strides(shape, dtype, parameter.device(), strides);
  Tensor& tensor = found->second;
  require(tensor.shape() == shape,
          "step: the optimizer's state '{}' has shape {}, not {}. Was it saved with other options?", name,
          tensor.shape(), shape);
  return tensor = with_strides(cast(to(tensor, parameter.device()), dtype), strides);
}

void Slot::drop_gradient() {
  parameter.zero_grad();
  own_passes = 0;
  curvature = {};
}

const kernels::StepState& Verdict::get() {
  if (!state_) {
    const std::vector<double> values = reading_();
    std::memcpy(static_cast<void*>(&state_.emplace()), values.data(), sizeof(kernels::StepState));
  }
  return *state_;
}

}  // namespace detail

namespace optim {
namespace {

using namespace detail;

constexpr double most_skips_in_a_row = 50;

std::string likely_cause(const kernels::StepState& step) {
  if (step.trouble == kernels::trouble::forward) {
    return "The loss is not finite, which no loss scale can mend. Look for NaN in the data, or lower the learning "
           "rate. step(amp, loss_of) names the cause, and mends it if activations outgrow FP16.";
  }
  if (std::isfinite(step.grad_norm) && step.grad_norm * step.clip_factor > 1e18) {
    return fmt::format(
        "The gradients' norm is {:.3g}, whose square the optimizer's state cannot hold. Set .max_grad_norm, or make "
        "the loss smaller.",
        step.grad_norm);
  }
  if (std::isfinite(step.grad_norm)) {
    return "The gradients are finite, but the Hessian-vector product is not. Look for an op with no finite second "
           "derivative there, such as sqrt or pow near 0, or use BF16.";
  }
  if (step.scale > 1) {
    return fmt::format("The gradients overflow at loss scale {}. Use a lower or a dynamic scale.", step.scale);
  }
  return fmt::format(
      "The loss is finite, but the gradients are not even at loss scale {}. That points to an overflow hidden in the "
      "forward pass, or to a derivative such as that of sqrt or log at 0.",
      step.scale);
}

Tensor mean_over(const World& world, const Tensor& scalar) {
  return world.size() == 1 ? scalar : tensor({world.sum(scalar.item()) / world.size()}, {}, {.dtype = float64});
}

std::vector<Update> collect_updates(OptimizerCore& core, double lr) {
  std::vector<Update> updates;
  for (Slot& slot : core.slots) {
    const Tensor gradient = slot.parameter.grad();
    if (!gradient.defined()) continue;
    updates.push_back({slot.parameter, alias(gradient), lr * slot.lr_factor, slot.weight_decay, &slot});
    require(gradient.device() == updates[0].gradient.device(),
            "{}: its parameters must be on one device, got {} and {}. Move the model with to().", core.options.name,
            updates[0].gradient.device(), gradient.device());
  }
  require(
      !updates.empty(),
      "{}: none of its {} parameters has a gradient. Did the forward pass run under NoGrad, is the loss from another "
      "model, or was backward not called since the last step?",
      core.options.name, core.slots.size());
  return updates;
}

/// Runs `update` with each 16-bit parameter's handle on its FP32 master, then rounds the masters into the parameters.
void on_master_weights(const std::vector<Update>& updates, const std::function<void()>& update) {
  const auto stamp = [](const Tensor& t) { return std::pair(t.impl().storage->serial(), t.impl().storage->version()); };
  std::vector<Slot*> narrow;
  for (const Update& entry : updates) {
    Slot& slot = *entry.slot;
    if (!is_16_bit(slot.parameter.dtype())) slot.master = {};
    if (!is_16_bit(slot.parameter.dtype())) continue;
    const bool is_current = slot.rounded == stamp(slot.parameter) && !slot.parameter.impl().storage->is_exposed();
    if (!is_current || !slot.master.defined()) master_of(slot.parameter, slot.master);
    slot.rounded = stamp(slot.master);
    slot.copy = {};
    narrow.push_back(&slot);
  }
  const auto swap_data = [&] {
    for (const Slot* slot : narrow) {
      TensorImpl& a = slot->parameter.impl();
      TensorImpl& b = slot->master.impl();
      std::swap(a.storage, b.storage);
      std::swap(a.dtype, b.dtype);
      std::swap(a.offset, b.offset);
    }
  };
  swap_data();
  try {
    update();
  } catch (...) {
    swap_data();
    throw;
  }
  swap_data();

  std::vector<kernels::Conversion> roundings;
  for (Slot* slot : narrow) {
    if (slot->rounded == stamp(slot->master)) continue;
    roundings.push_back({flat_of(slot->parameter), rows_of(slot->master)});
    slot->parameter.impl().storage->mark_written();
    slot->rounded = stamp(slot->parameter);
  }
  backend_of(updates[0].parameter).convert(roundings, nullptr, nullptr);
}

/// `m = 0.9 * m + g` points a handle elsewhere, and leaves the state as it was.
void require_state_written(const OptimizerCore& core) {
  for (const Slot& slot : core.slots) {
    for (const auto& [name, state] : slot.state) {
      const Storage& storage = *state.impl().storage;
      require(!std::exchange(state.impl().was_rebound, false) || storage.version() > 0 || storage.is_exposed(),
              "{0}: its update gave the handle of state '{1}' another tensor, and never wrote the state, so each step "
              "would start afresh. In place of {1} = value, write hs::assign({1}, value).",
              core.options.name, name);
    }
  }
}

}  // namespace

bool StepResult::applied() const { return verdict_->get().applied != 0; }
double StepResult::grad_norm() const { return verdict_->get().grad_norm; }
double StepResult::lr() const { return verdict_->get().lr; }
double StepResult::loss_scale() const { return verdict_->get().next_scale; }
double StepResult::loss() const { return verdict_->get().loss; }
double StepResult::hessian_trace() const { return verdict_->get().hessian_trace; }
double StepResult::probe_scale() const { return verdict_->get().probe_scale; }

Tensor Update::state(const std::string& name, const std::optional<Shape>& shape) const {
  return slot->state_tensor(name, shape.value_or(parameter.shape()), widened(parameter.dtype())).owners_handle();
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
  for (const Tensor& parameter : parameters) core_->slots.push_back({parameter, options.lr_factor, weight_decay});
  distribute(core_->world());
}

void Optimizer::distribute(const World& world) {
  if (world.size() == 1) return;
  core_->averager = std::make_unique<Averager>(world, *core_);
  ++core_->generation;
}

void Optimizer::backward(const Tensor& loss, const BackwardOptions& options) {
  optim::backward(loss, {*this}, options);
}

StepResult Optimizer::step() {
  issue_update({});
  return read_verdict();
}

void Optimizer::issue_update(const Tensor& loss) {
  const ContextGuard plain({.recording = false});
  OptimizerCore& core = *core_;
  core.require_saved_order(core.saved_norms);
  core.saved_norms.clear();
  if (core.averager && !core.averager->is_averaged()) core.averager->average(/*were_offered=*/false);
  const double rate = lr();
  const std::vector<Update> updates = collect_updates(core, rate);
  const Device device = updates[0].parameter.device();
  kernels::Backend& backend = kernels::backend(device);

  std::vector<Tensor> gradients;
  gradients.reserve(updates.size());
  for (const Update& update : updates) gradients.push_back(update.gradient);
  const Tensor squared_norm = sum_of_squares(gradients, device);
  const Tensor curvature_squares = core.curvature ? Curvature::check(core.slots, device) : Tensor();
  const bool is_double = std::ranges::count(gradients, float64, &Tensor::dtype) == std::ssize(gradients);
  kernels::StepState* state = core.step.on(device);
  backend.decide(kernels::JudgeStep{
      state, core.pass_scaler.impl().state_on(device), data_of<double>(squared_norm),
      data_of<double>(curvature_squares), is_double ? 0x1p1020 : 0x1p124, core.options.max_grad_norm, rate,
      late_values() != nullptr ? &late_values()->lr : nullptr, core.pass_scaler.impl().options().min_scale});

  if (core.is_fused || core.step.read().applied != 0) {
    if (!core.is_fused) scale_all(gradients, core.step.field(offsetof(kernels::StepState, clip_factor)));
    on_master_weights(updates, [&] { update(updates); });
    require_state_written(core);
  }
  zero_grad();
  Scaler& scaler = core.pass_scaler.impl();
  const Tensor here = loss.defined() ? to(mean_over(core.world(), loss), device) : loss;
  backend.decide(kernels::CountStep{state, here.defined() ? rows_of(here) : kernels::Rows(),
                                    scaler.enabled() ? scaler.state_on(device) : nullptr,
                                    core.curvature ? core.curvature->scaler().impl().state_on(device) : nullptr});
}

// A GPU is asked about the step before this one, so that the host does not wait.
StepResult Optimizer::read_verdict() {
  OptimizerCore& core = *core_;
  const std::shared_ptr<Verdict> previous =
      std::exchange(core.latest, std::make_shared<Verdict>(core.step.read_later()));
  const kernels::StepState& known = (core.step.device().is_cpu() ? core.latest : previous)->get();
  if (known.skips_in_a_row >= most_skips_in_a_row) {
    fail("{}: {} steps in a row were skipped, and the weights are as they were before them. {}", core.options.name,
         known.skips_in_a_row, likely_cause(known));
  }
  return StepResult(core.latest);
}

void Optimizer::zero_grad() {
  if (core_->averager) core_->averager->end_step();
  if (std::ranges::none_of(core_->slots, [](const Slot& slot) { return slot.parameter.grad().defined(); })) return;
  for (Slot& slot : core_->slots) slot.drop_gradient();
  Scaler& own = core_->scaler.impl();
  own.end_step();
  if (Scaler& used = core_->pass_scaler.impl(); &used != &own) used.end_step();
  if (core_->curvature) core_->curvature->scaler().impl().end_step();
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
  Mender& mender = amp.impl();
  const Scaler& own = core_->scaler.impl();
  if (&own == &mender.scaler.impl()) return;
  if (core_->was_given_scaler) {
    require(mender.options.scaler.value_or(own.options()) == own.options(),
            "{}: it was given a scaler, and amp::initialize was given other options for one, so one of them would be "
            "ignored. Leave out .scaler, or call optimizer.set_scaler(amp.scaler()).",
            core_->options.name);
    mender.scaler = core_->scaler;
    return;
  }
  mender.scaler.impl().take_over_from(own);
  core_->use_scaler(mender.scaler);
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

}  // namespace optim
}  // namespace halfstep
