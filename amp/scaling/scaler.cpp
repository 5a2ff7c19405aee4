#include "halfstep/amp/scaling/scaler.h"

#include <algorithm>

#include "halfstep/amp/scaling/unscaler.h"
#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/op_scaling.h"
#include "halfstep/autograd/ops/elementwise.h"

namespace halfstep::detail {
namespace {

using kernels::PassState;

/// Nearly always everything is on one device already, and this copies nothing.
std::vector<Tensor> gathered_on(Device device, std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors) {
    if (tensor.defined()) tensor = to(tensor, device);
  }
  return tensors;
}

/// Under create_graph, dividing by the scale is an op on the tape. It holds that pass's own copy of the scale, so a
/// later change cannot reach it, and that pass's failure, so that passes through it know whether they can be trusted.
Tensor recorded_unscale(const Tensor& scaled, const Edge& target, bool lean, const Tensor& inverse,
                        const Tensor& failure) {
  const Tensor gradient =
      rescale(to(scaled, inverse.device()), inverse, gradient_dtype(target, lean), gradient_strides(target));
  if (gradient.requires_grad()) gradient.impl().edge.node->failure = failure;
  return counted_as(&MemoryUse::gradients, gradient);
}

Tensor choose_lift(PassState* pass, const kernels::ScalerState* probe, const std::vector<Tensor>& pending,
                   Device device) {
  const Tensor squares = sum_of_squares(gathered_on(device, pending), device);
  Tensor lift = empty({}, float32, device);
  kernels::backend(device).decide(kernels::LiftPass{pass, data_of<double>(squares), probe, data_of<float>(lift)});
  return lift;
}

}  // namespace

Scaler::Scaler(const amp::GradScalerOptions& options) : options_(options), state_({.scale = options.init_scale}) {
  require_positive("GradScaler", "min_scale", options.min_scale);
  require_positive("GradScaler", "max_scale", options.max_scale);
  require_positive("GradScaler", "growth_interval", static_cast<double>(options.growth_interval));
  require(options.min_scale <= options.init_scale && options.init_scale <= options.max_scale,
          "GradScaler: .init_scale must be from .min_scale to .max_scale, {} to {}, got {}", options.min_scale,
          options.max_scale, options.init_scale);
  require(options.growth_factor >= 1, "GradScaler: .growth_factor must be 1 or more, got {}", options.growth_factor);
  require(options.backoff_factor > 0 && options.backoff_factor <= 1,
          "GradScaler: .backoff_factor must be above 0 and at most 1, got {}", options.backoff_factor);
}

ScaledGradients Scaler::run(Pass& pass, ScaledRun run) {
  const ContextGuard guard({.recording = run.create_graph, .in_backward = true});
  const bool scaled = run.scaled && enabled();
  const bool scales_each_op = run.scales_each_op.value_or(pass.needs_op_scales(run.create_graph));
  const Device device = pass.outputs()[0].device();
  kernels::Backend& backend = kernels::backend(device);
  is_fresh_ = is_fresh_ && !scaled;

  // Choose the scale, and see whether the pass is doomed from the start.
  DeviceStruct<PassState> record(device);
  const Tensor loss_check = finite_check(gathered_on(device, pass.outputs()), device);
  const Tensor inherited =
      pass.failures().empty() ? Tensor() : sum_of_squares(gathered_on(device, pass.failures()), device);
  const bool is_probe = run.lift.defined();
  const Tensor lift = is_probe ? to(run.lift, device) : run.lift;
  const auto* probe = data_of<kernels::ScalerState>(run.probe);
  backend.decide(kernels::BeginPass{state_.on(device), record.on(device), scaled, scales_each_op,
                                    data_of<double>(loss_check), data_of<double>(inherited), data_of<double>(lift),
                                    probe});

  // Every gradient is linear in the seeds, so scaling them scales it.
  const Tensor inverse = record.field(offsetof(PassState, inverse));
  std::vector<Tensor> seeds = seeds_for(pass, std::move(run.grad_outputs));
  if (scaled || run.weight != 1) {
    const Tensor weighted = record.field(offsetof(PassState, factor)) * run.weight;
    for (Tensor& seed : seeds) {
      const bool stays_exact = is_probe && run.lean;  // Signs, times a power of two.
      seed = rescale(seed, weighted, stays_exact ? seed.dtype() : promote(seed.dtype(), float32));
    }
  }
  PassOptions options{run.create_graph, run.retain_graph, scales_each_op,
                      state_.field(offsetof(kernels::ScalerState, op_scale))};
  // The check comes after the division, since dividing by a scale below 1 can itself overflow.
  Tensor check = scaled || scales_each_op ? record.field(offsetof(PassState, overflowed)) : Tensor();
  Unscaler unscaler(pass, run, inverse, data_of<double>(check));
  if (scaled && !scales_each_op && !is_probe && options_.min_scale < options_.max_scale) {
    options.lift = [&](const std::vector<Tensor>& pending) {
      unscaler.flush();  // These were not lifted.
      return choose_lift(record.on(device), probe, pending, device);
    };
  }
  if (run.on_complete) {
    options.on_complete = [&](const Node& target, const Tensor& g) { run.on_complete(target, g, inverse); };
  }
  if (!run.create_graph) options.take = std::bind_front(&Unscaler::add, &unscaler);
  std::vector<Tensor> gradients = pass.run(std::move(seeds), std::move(options));

  if (run.create_graph) {
    const Tensor failure = record.field(offsetof(PassState, failure));
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined()) {
        gradients[i] = recorded_unscale(gradients[i], pass.targets()[i], run.lean, inverse, failure);
      }
    }
    check = finite_check(gradients, device);
  } else {
    gradients = unscaler.finish(std::move(gradients));
  }
  backend.decide(kernels::EndPass{state_.on(device), record.on(device), scaled, scales_each_op, is_probe,
                                  data_of<double>(check), options_.backoff_factor, options_.min_scale});
  if (optimizers_ == 0) end_step();

  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined()) gradients[i] = to(gradients[i], pass.targets()[i].node->outputs[0].device);
  }
  return {std::move(gradients), record.field(offsetof(PassState, lift))};
}

void Scaler::end_step() {
  kernels::backend(state_.device())
      .decide(kernels::EndStep{state_.on(state_.device()), static_cast<double>(options_.growth_interval),
                               options_.growth_factor, options_.max_scale});
}

void Scaler::write(const kernels::ScalerState& state) {
  state_.write(state);
  is_fresh_ = false;
}

void Scaler::set_scale(double scale) {
  kernels::ScalerState state = read();
  state.scale = std::clamp(scale, options_.min_scale, options_.max_scale);
  write(state);
}

void Scaler::take_over_from(const Scaler& old) {
  if (old.is_fresh_ || (!is_fresh_ && optimizers_ > 0)) return;
  write(old.read());
  set_scale(old.read().scale);
}

void Scaler::save(StateDict& state, const std::string& prefix) const {
  const kernels::ScalerState now = read();
  state[prefix + "scale"] = number_to_save(now.scale);
  state[prefix + "op_scale"] = number_to_save(now.op_scale);
  state[prefix + "lift_limit"] = number_to_save(now.lift_limit);
  state[prefix + "clean_steps"] = number_to_save(now.clean_steps);
}

kernels::ScalerState Scaler::parse(const StateDict& state, const std::string& prefix) const {
  kernels::ScalerState loaded = read();
  loaded.scale = std::clamp(saved_number(state, prefix + "scale"), options_.min_scale, options_.max_scale);
  // Format 1 has neither of these.
  const auto or_highest = [&](const char* name, double lowest, double highest) {
    return state.contains(prefix + name) ? std::clamp(saved_number(state, prefix + name), lowest, highest) : highest;
  };
  loaded.op_scale = or_highest("op_scale", kernels::min_op_scale, 1);
  loaded.lift_limit = or_highest("lift_limit", 1, kernels::max_lift);
  loaded.clean_steps = saved_number(state, prefix + "clean_steps");
  return loaded;
}

double saved_number(const StateDict& state, const std::string& key) {
  const auto found = state.find(key);
  require(found != state.end() && found->second.defined() && found->second.numel() == 1,
          "load_state_dict: the state has no number '{}'. Is it from another kind of object?", key);
  const double value = found->second.item();
  require(value >= 0 && std::isfinite(value), "load_state_dict: '{}' must be 0 or more, got {}", key, value);
  return value;
}

Tensor number_to_save(double value) { return tensor({value}, {}, {.dtype = float64}); }

}  // namespace halfstep::detail
