// The arithmetic itself is in kernels/shared/updates.h.
#include "halfstep/optim/optimizers.h"

#include <algorithm>
#include <array>

#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/weight_cache.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::optim {
namespace {

using namespace detail;

kernels::Parameter describe(const Update& update) {
  return {.weight = update.parameter.data(),
          .dtype = update.parameter.dtype(),
          .size = update.parameter.numel(),
          .gradient = update.gradient.data(),
          .counts = data_of<std::int64_t>(update.slot->state_tensor("counts", {2}, int64)),
          .lr_factor = update.slot->lr_factor,
          .weight_decay = update.weight_decay};
}

void prepare_copy(OptimizerCore& core, Slot& slot) {
  const Tensor& p = slot.parameter;
  const std::optional<DType> wanted = dtype_in_training(p);
  const bool fits = slot.copy.defined() && slot.copy.device() == p.device() && p.dtype() == float32 &&
                    slot.copy.dtype() == wanted.value_or(slot.copy.dtype());
  if (fits || (!wanted && !slot.copy.defined())) return;
  core.generation += slot.copy.defined() ? 1 : 0;
  slot.copy = wanted && p.dtype() == float32 ? empty(p.shape(), *wanted, p.device(), dense_strides(p)) : Tensor();
}

/// `complete` adds a parameter's state to its description. All of that is allocated before any weight is written.
template <class Complete>
void run_fused(OptimizerCore& core, const kernels::UpdateRule& rule, const std::vector<Update>& updates,
               const Complete& complete) {
  std::vector<kernels::Parameter> parameters;
  parameters.reserve(updates.size());
  std::vector<kernels::Conversion> copies;
  for (const Update& update : updates) {
    complete(update, parameters.emplace_back(describe(update)));
    prepare_copy(core, *update.slot);
    if (update.slot->copy.defined()) copies.push_back({flat_of(update.slot->copy), rows_of(update.parameter)});
  }
  const Device device = updates[0].parameter.device();
  kernels::backend(device).update(rule, parameters, core.step.on(device));
  kernels::backend(device).convert(copies, nullptr, nullptr);
  for (const Update& update : updates) OptimizerCore::note_written(*update.slot);
}

template <class Options>
void check_adam_options(const char* name, const Options& options) {
  require_below_one(name, "beta1", options.beta1);
  require_below_one(name, "beta2", options.beta2);
  require_positive(name, "eps", options.eps);
}

/// Says where AdaHessian's blocks lie in a parameter's memory.
void set_blocks(kernels::Parameter& described, const Tensor& parameter, std::int64_t block_size) {
  const Shape& shape = parameter.shape();
  if (shape.size() < 2 || parameter.numel() == 0) return;
  described.block_length = shape.size() == 2 ? block_size : parameter.numel() / (shape[0] * shape[1]);
  if (described.block_length == 1 || has_strides(parameter, contiguous_strides(shape))) return;
  require(shape.size() > 2 && has_strides(parameter, channels_last_strides(shape)),
          "AdaHessian: a parameter of shape {} has strides {}, in which its blocks are scattered. Make it contiguous.",
          shape, parameter.strides());
  described.block_stride = shape[1];
}

const Slot& slot_of(const OptimizerCore& core, const Tensor& parameter) {
  const auto found = std::ranges::find_if(core.slots, [&](const Slot& slot) { return slot.parameter.is(parameter); });
  require(found != core.slots.end(), "AdaHessian: this tensor, of shape {}, is not one of its parameters",
          parameter.shape());
  return *found;
}

/// On the device.
Tensor total_trace(const std::vector<Update>& updates) {
  const Tensor each = empty({std::ssize(updates)}, float64, updates[0].parameter.device());
  std::vector<kernels::Conversion> copies;
  for (const Update& update : updates) {
    copies.push_back({{data_of<double>(each) + copies.size(), float64, 1}, rows_of(update.state("trace", Shape()))});
  }
  backend_of(each).convert(copies, nullptr, nullptr);
  return sum(each);
}

double trace_of(const Slot& slot) { return slot.state.contains("trace") ? slot.state.at("trace").item() : 0; }

}  // namespace

SGD::SGD(const std::vector<Tensor>& parameters, const SGDOptions& options, const std::optional<amp::GradScaler>& scaler)
    : Optimizer(parameters, {"SGD", options.lr, options.weight_decay, options.max_grad_norm}, scaler),
      options_(options) {
  require_not_negative("SGD", "momentum", options.momentum);
  require_fraction("SGD", "dampening", options.dampening);
  require(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
          "SGD: .nesterov needs a .momentum above 0 and no .dampening, got {} and {}", options.momentum,
          options.dampening);
  core().is_fused = true;
}

void SGD::update(const std::vector<Update>& updates) {
  run_fused(core(), kernels::Sgd{options_.momentum, options_.dampening, options_.nesterov}, updates,
            [&](const Update& update, kernels::Parameter& described) {
              if (options_.momentum > 0) described.first = update.state("momentum").data();
            });
}

AdamW::AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options,
             const std::optional<amp::GradScaler>& scaler)
    : Optimizer(parameters, {"AdamW", options.lr, options.weight_decay, options.max_grad_norm}, scaler),
      options_(options) {
  check_adam_options("AdamW", options);
  core().is_fused = true;
}

void AdamW::update(const std::vector<Update>& updates) {
  run_fused(core(), kernels::AdamW{options_.beta1, options_.beta2, options_.eps}, updates,
            [](const Update& update, kernels::Parameter& described) {
              described.first = update.state("mean").data();
              described.second = update.state("mean_square").data();
            });
}

AdaHessian::AdaHessian(const std::vector<Tensor>& parameters, const AdaHessianOptions& options,
                       const std::optional<amp::GradScaler>& scaler)
    : Optimizer(parameters, {"AdaHessian", options.lr, options.weight_decay, options.max_grad_norm}, scaler),
      options_(options) {
  check_adam_options("AdaHessian", options);
  require_fraction("AdaHessian", "hessian_power", options.hessian_power);
  require(options.max_update > 0, "AdaHessian: .max_update must be above 0, got {}", options.max_update);
  require_positive("AdaHessian", "block_size", static_cast<double>(options.block_size));
  require_positive("AdaHessian", "probes", static_cast<double>(options.probes));
  require_positive("AdaHessian", "update_every", static_cast<double>(options.update_every));
  core().is_fused = true;
  core().curvature = std::make_unique<Curvature>(options.probes, options.update_every,
                                                 options.eps < 1e-6 || options.hessian_power < 1);
}

void AdaHessian::update(const std::vector<Update>& updates) {
  std::vector<std::pair<Tensor, Tensor>> traces;  // Each saved one, and its successor.
  run_fused(
      core(),
      kernels::AdaHessian{options_.beta1, options_.beta2, options_.eps, options_.hessian_power, options_.max_update},
      updates, [&](const Update& update, kernels::Parameter& described) {
        set_blocks(described, update.parameter, std::min(options_.block_size, described.size));
        described.first = update.state("mean").data();
        described.second = update.state("mean_square", Shape{described.items()}).data();
        const Tensor& curvature = update.slot->curvature;
        if (!curvature.defined()) return;
        described.curvature = curvature.data();
        traces.emplace_back(update.state("trace", Shape()), sum(curvature));
      });
  const Tensor applied = core().step.field(offsetof(kernels::StepState, applied));
  for (const auto& [saved, latest] : traces) {
    map_into(saved, kernels::formula::Where(), saved.dtype(),
             std::array{view_of(applied), view_of(latest), view_of(saved)});
  }
  copy_into(core().step.field(offsetof(kernels::StepState, hessian_trace)), total_trace(updates));
}

double AdaHessian::hessian_trace() const {
  double total = 0;
  for (const Slot& slot : core().slots) total += trace_of(slot);
  return total;
}

double AdaHessian::hessian_trace(const Tensor& parameter) const { return trace_of(slot_of(core(), parameter)); }

Tensor AdaHessian::hessian_diagonal(const Tensor& parameter) const {
  const Tensor& estimate = slot_of(core(), parameter).curvature;
  return estimate.defined() ? clone(estimate) : Tensor();
}

amp::GradScaler AdaHessian::probe_scaler() const { return core().curvature->scaler(); }

}  // namespace halfstep::optim
