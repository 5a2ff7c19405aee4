#include "halfstep/amp/scaler.h"

#include <algorithm>

#include "halfstep/autograd/call.h"
#include "halfstep/autograd/grad_steps.h"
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

Tensor times(const Tensor& x, const Tensor& factor) { return x * to(cast(factor, widened(x.dtype())), x.device()); }

/// Under create_graph, dividing by the scale is an op on the tape. It holds that pass's own copy of the scale, so a
/// later change cannot reach it, and that pass's trouble, so that passes through it know whether they can be trusted.
Tensor recorded_unscale(const Tensor& scaled, const Edge& target, const Tensor& inverse, const Tensor& trouble) {
  const Call call(Op::unscale, {scaled});
  const Tensor gradient = empty(scaled.shape(), widened(scaled.dtype()), scaled.device(), gradient_strides(target));
  map_into(gradient, kernels::formula::Mul(), gradient.dtype(),
           std::array{view_of(scaled), view_of(inverse, scaled.shape())});
  call.record(gradient, keep::nothing, [](const Backward& b) -> Gradients { return {times(b.dy(), b.constant(0))}; },
              {inverse});
  if (gradient.requires_grad()) gradient.impl().edge.node->trouble = trouble;
  return gradient;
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

std::vector<Tensor> Scaler::run(Pass& pass, ScaledRun run) {
  const ContextGuard guard({.recording = run.create_graph});
  const bool scaled = run.scaled && enabled();
  const Device device = pass.outputs()[0].device();
  kernels::Backend& backend = kernels::backend(device);

  // Choose the scale, and see whether the pass is doomed from the start.
  DeviceStruct<PassState> record(device);
  const Tensor loss_check = finite_check(gathered_on(device, pass.outputs()), device);
  const Tensor inherited =
      pass.troubles().empty() ? Tensor() : sum_of_squares(gathered_on(device, pass.troubles()), device);
  backend.decide(kernels::BeginPass{state_.on(device), record.on(device), scaled, data_of<double>(loss_check),
                                    data_of<double>(inherited), data_of<double>(run.limit), run.limit_factor});

  // Every gradient is linear in the seeds, so scaling them scales it.
  std::vector<Tensor> seeds = seeds_for(pass, std::move(run.grad_outputs));
  if (scaled || run.weight != 1) {
    const Tensor factor = record.field(offsetof(PassState, scale)) * run.weight;
    for (Tensor& seed : seeds) seed = times(seed, factor);
  }
  const Tensor inverse = record.field(offsetof(PassState, inverse));
  Pass::OnComplete tell;
  if (run.on_complete) tell = [&](const Node& target, const Tensor& g) { run.on_complete(target, g, inverse); };
  std::vector<Tensor> gradients =
      gathered_on(device, pass.run(std::move(seeds), run.create_graph, run.retain_graph, tell));

  // The check comes after the division, since dividing by a scale below 1 can itself overflow.
  Tensor check;
  if (run.create_graph) {
    const Tensor trouble = record.field(offsetof(PassState, trouble));
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined()) gradients[i] = recorded_unscale(gradients[i], pass.targets()[i], inverse, trouble);
    }
    check = finite_check(gradients, device);
  } else {
    if (scaled) check = record.field(offsetof(PassState, overflowed));
    tidy_gradients(pass, gradients, inverse, data_of<double>(check));
  }
  backend.decide(kernels::EndPass{state_.on(device), record.on(device), scaled, data_of<double>(check),
                                  options_.backoff_factor, options_.min_scale});
  if (optimizers_ == 0) end_step();

  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined()) gradients[i] = to(gradients[i], pass.targets()[i].node->outputs[0].device);
  }
  return gradients;
}

void Scaler::end_step() {
  kernels::backend(state_.device())
      .decide(kernels::EndStep{state_.on(state_.device()), static_cast<double>(options_.growth_interval),
                               options_.growth_factor, options_.max_scale});
}

Tensor Scaler::scale_on(Device device) {
  state_.on(device);
  return state_.field(offsetof(kernels::ScalerState, scale));
}

void Scaler::set_scale(double scale) {
  kernels::ScalerState state = read();
  state.scale = std::clamp(scale, options_.min_scale, options_.max_scale);
  write(state);
}

void Scaler::save(StateDict& state, const std::string& prefix) const {
  const kernels::ScalerState now = read();
  state[prefix + "scale"] = number_to_save(now.scale);
  state[prefix + "clean_steps"] = number_to_save(now.clean_steps);
}

kernels::ScalerState Scaler::parse(const StateDict& state, const std::string& prefix) const {
  kernels::ScalerState loaded = read();
  loaded.scale = std::clamp(saved_number(state, prefix + "scale"), options_.min_scale, options_.max_scale);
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
