#include "halfstep/optim/adahessian.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/layout.h"
#include "halfstep/optim/fused_update.h"

namespace halfstep::optim {
namespace {

using namespace detail;

/// A parameter's blocks are runs of this many elements, in row-major order. The last may be short.
std::int64_t block_length(const Tensor& parameter, std::int64_t block_size) {
  const Shape& shape = parameter.shape();
  if (shape.size() < 2 || parameter.numel() == 0) return 1;
  return shape.size() == 2 ? std::min(block_size, parameter.numel()) : parameter.numel() / (shape[0] * shape[1]);
}

/// How far apart a block's elements lie in memory.
std::int64_t block_stride(const Tensor& parameter, std::int64_t length) {
  const Shape& shape = parameter.shape();
  if (length == 1 || has_strides(parameter, contiguous_strides(shape))) return 1;
  require(shape.size() > 2 && has_strides(parameter, channels_last_strides(shape)),
          "AdaHessian: a parameter of shape {} has strides {}, in which its blocks are scattered. Make it contiguous.",
          shape, parameter.strides());
  return shape[1];
}

Tensor block_means(const Tensor& x, std::int64_t length) {
  const std::int64_t blocks = (x.numel() + length - 1) / length;
  const Tensor padding = zeros({blocks * length - x.numel()}, {x.dtype(), x.device()});
  const auto sums = [&](const Tensor& t) { return sum(reshape(cat({flatten(t), padding}), {blocks, length}), 1); };
  return sums(x) / sums(ones_like(x));
}

void plain_adahessian(const AdaHessianOptions& o, const Update& u, double steps, double curved_steps) {
  const std::int64_t length = block_length(u.parameter, o.block_size);
  const Tensor least = block_means(abs(u.gradient), length) / o.max_update - o.eps;
  const Tensor m = u.state("mean");
  const Tensor v = u.state("mean_square", least.shape());
  assign(m, o.beta1 * m + (1 - o.beta1) * u.gradient);
  if (u.curvature.defined()) {
    const Tensor d = maximum(block_means(abs(u.curvature), length), least);
    assign(v, o.beta2 * v + (1 - o.beta2) * d * d);
  }
  if (curved_steps == 0) return;  // It has no step size yet.
  const Tensor of_block = pow(v / (1 - std::pow(o.beta2, curved_steps)), o.hessian_power / 2) + o.eps;
  const Tensor of_element = narrow(flatten(expand(unsqueeze(of_block, 1), {-1, length})), 0, 0, m.numel());
  const Tensor direction = m / (1 - std::pow(o.beta1, steps)) / reshape(of_element, m.shape());
  assign(u.parameter,
         u.parameter - u.lr * (clamp(direction, -o.max_update, o.max_update) + u.weight_decay * u.parameter));
}

/// If the step is applied, it keeps each estimate's sum and moves their averages. It puts the total in the step's
/// status. All that happens on the device, where the parameters' numbers are gathered into vectors, and then put back.
void note_traces(const OptimizerCore& core, const std::vector<Update>& updates) {
  constexpr double smoothing = 0.99;
  const Tensor applied = core.step.field(offsetof(kernels::StepState, applied)) != 0;
  const std::int64_t count = std::ssize(updates);
  // This step's sums, then a row for each state. An average starts at zero, and is divided by one of ones that does
  // too.
  const std::array names = {"trace", "mean_trace", "mean_of_ones"};
  const Tensor rows = empty({1 + std::ssize(names), count}, float64, applied.device());
  const auto cell = [&](std::int64_t row, std::int64_t i) { return alias(rows, {1}, {1}, row * count + i); };
  std::vector<kernels::Conversion> gathering;
  std::vector<kernels::Conversion> scattering;
  for (std::int64_t i = 0; i < count; ++i) {
    for (std::int64_t row = 1; const char* name : names) {
      gathering.push_back({flat_of(cell(row, i)), rows_of(updates[i].state(name, Shape()))});
      scattering.push_back({flat_of(updates[i].state(name, Shape())), rows_of(cell(row++, i))});
    }
    if (const Tensor& terms = updates[i].curvature; terms.defined()) {
      backend_of(rows).reduce(kernels::Reducer::sum, view_of(cell(0, i)), view_of(alias(terms, {terms.numel()}, {1})),
                              1);
    } else {
      gathering.push_back({flat_of(cell(0, i)), rows_of(updates[i].state("trace", Shape()))});
    }
  }
  backend_of(rows).convert(gathering, nullptr, nullptr);
  const auto move = [&](std::int64_t row, const Tensor& towards, double kept) {
    const Tensor old = select(rows, 0, row);
    copy_into(old, where(applied, kept * old + (1 - kept) * towards, old));
  };
  move(1, select(rows, 0, 0), 0);
  move(2, select(rows, 0, 0), smoothing);
  move(3, ones({}, {float64, rows.device()}), smoothing);
  backend_of(rows).convert(scattering, nullptr, nullptr);
  copy_into(core.step.field(offsetof(kernels::StepState, hessian_trace)), sum(select(rows, 0, 1)));
}

const Slot& slot_of(const OptimizerCore& core, const Tensor& parameter) {
  const auto found = std::ranges::find_if(core.slots, [&](const Slot& slot) { return slot.parameter.is(parameter); });
  require(found != core.slots.end(), "AdaHessian: this tensor, of shape {}, is not one of its parameters",
          parameter.shape());
  return *found;
}

double trace_of(const Slot& slot) { return slot.state.contains("trace") ? slot.state.at("trace").item() : 0; }

}  // namespace

AdaHessian::AdaHessian(const std::vector<Tensor>& parameters, const AdaHessianOptions& options,
                       const std::optional<amp::GradScaler>& scaler)
    : Optimizer(parameters,
                {"AdaHessian", options.lr, options.weight_decay, options.max_grad_norm,
                 CurvatureOptions{options.update_every, options.probes,
                                  /*is_coarse=*/options.eps >= 1e-6 && options.hessian_power == 1}},
                scaler),
      options_(options) {
  check_adam_options("AdaHessian", options);
  require_fraction("AdaHessian", "hessian_power", options.hessian_power);
  require(options.max_update > 0, "AdaHessian: .max_update must be above 0, got {}", options.max_update);
  require_positive("AdaHessian", "block_size", static_cast<double>(options.block_size));
  core().is_fused = true;
  core().is_lean = options.lean;
}

// Hutchinson's estimate: for z of random signs, the terms of z * Hz that are off the diagonal cancel on average.
std::vector<Tensor> AdaHessian::estimate_curvature(const BackwardGraph& graph) {
  const double share = 1 / static_cast<double>(options_.probes);
  std::vector<Tensor> means(graph.parameters().size());
  for (std::int64_t probe = 0; probe < options_.probes; ++probe) {
    const std::vector<Tensor> hz =
        graph.hessian_times(graph.signs(probe), {.retain_graph = probe + 1 < options_.probes});
    for (std::size_t i = 0; i < hz.size(); ++i) {
      graph.apply_signs(hz[i], i, probe, share);  // They are drawn again, which saves keeping them.
      add_to_total(means[i], hz[i]);
    }
  }
  return means;
}

void AdaHessian::update(const std::vector<Update>& updates) {
  const AdaHessianOptions& o = options_;
  const auto describe_state = [&](const Update& u, kernels::Parameter& described) {
    described.block_length = block_length(u.parameter, o.block_size);
    described.block_stride = block_stride(u.parameter, described.block_length);
    described.first = moment(u, "mean");
    described.second = described.is_lean && described.block_length == 1
                           ? moment(u, "mean_square")
                           : u.state("mean_square", Shape{described.blocks()}).data();
    described.curvature = data_of<void>(u.curvature);
    if (u.curvature.defined()) described.curvature_dtype = u.curvature.dtype();
  };
  note_traces(core(), updates);  // It allocates, and so may throw, which must not come after a weight is written.
  const kernels::AdaHessian rule{o.beta1, o.beta2, o.eps, o.hessian_power, o.max_update};
  FusedUpdate{rule, describe_state, std::bind_front(plain_adahessian, o)}.run(core(), updates);
}

double AdaHessian::hessian_trace() const {
  double total = 0;
  for (const Slot& slot : core().slots) total += trace_of(slot);
  return total;
}

double AdaHessian::hessian_trace(const Tensor& parameter) const { return trace_of(slot_of(core(), parameter)); }

double AdaHessian::mean_hessian_trace(const Tensor& parameter) const {
  const StateDict& state = slot_of(core(), parameter).state;
  const double weight = state.contains("mean_of_ones") ? state.at("mean_of_ones").item() : 0;
  return weight > 0 ? state.at("mean_trace").item() / weight : 0;
}

Tensor AdaHessian::hessian_diagonal(const Tensor& parameter) const {
  const Tensor& estimate = slot_of(core(), parameter).curvature;
  return estimate.defined() ? copy_of(estimate, widened(estimate.dtype())) : Tensor();
}

amp::GradScaler AdaHessian::probe_scaler() const { return core().curvature->scaler; }

}  // namespace halfstep::optim
