#include "halfstep/optim/curvature.h"

#include <array>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/capture.h"
#include "halfstep/core/check.h"
#include "halfstep/core/random.h"
#include "halfstep/kernels/probing.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::detail {
namespace {

void add_or_keep(Tensor& total, const Tensor& addend) {
  if (total.defined()) {
    add_into(total, addend);
  } else {
    total = addend;
  }
}

}  // namespace

Curvature::Curvature(std::int64_t probes, std::int64_t update_every, bool needs_tiny_values)
    : probes_(probes), update_every_(update_every), needs_tiny_values_(needs_tiny_values), seed_(rng_state().seed) {
  scaler_.impl().attach();
}

Curvature::~Curvature() { scaler_.impl().detach(); }

// Probes have streams of their own, so they disturb no other random numbers, and can be made again instead of kept.
Tensor Curvature::signs(const Tensor& gradient, std::size_t slot, std::int64_t draw) const {
  Tensor z = empty(gradient.shape(), gradient.dtype(), gradient.device(), gradient.strides());
  const Philox philox{seed_, std::uint64_t{1} << 63 | draw, std::uint64_t{slot} << 40,
                      late_values() != nullptr ? &late_values()->probes : nullptr};
  if (z.numel() > 0) backend_of(z).run(kernels::RandomFill{kernels::RandomFill::Kind::signs, flat_of(z), philox});
  return z;
}

std::vector<Tensor> Curvature::estimate(const std::vector<Slot>& slots, const std::vector<Tensor>& gradients,
                                        std::int64_t step, const ScaledRun& like) const {
  // A gradient that is off the tape is a constant, and has no curvature.
  std::vector<std::size_t> varying;
  std::vector<Tensor> outputs;
  std::vector<Tensor> parameters;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (!gradients[i].defined() || !gradients[i].requires_grad()) continue;
    varying.push_back(i);
    outputs.push_back(gradients[i]);
    parameters.push_back(slots[i].parameter);
  }

  std::vector<Tensor> means(slots.size());
  const kernels::Probing probing;
  for (std::int64_t probe = 0; probe < probes_ && !varying.empty(); ++probe) {
    const std::int64_t draw = step * probes_ + probe;
    ScaledRun run = like;
    run.retain_graph = like.retain_graph || probe + 1 < probes_;
    for (const std::size_t i : varying) run.grad_outputs.push_back(signs(gradients[i], i, draw));
    Pass pass("AdaHessian", outputs, parameters);
    const std::vector<Tensor> products = scaler_.impl().run(pass, std::move(run)).gradients;

    for (std::size_t k = 0; k < varying.size(); ++k) {
      const Tensor& hz = products[k];
      if (!hz.defined()) continue;
      const Tensor z = signs(outputs[k], varying[k], draw);
      map_into(hz, kernels::formula::Product(), hz.dtype(),
               std::array{view_of(hz), view_of(z), constant_view(1 / static_cast<double>(probes_), hz.shape())});
      add_or_keep(means[varying[k]], hz);
    }
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const Tensor& g = gradients[i];
    if (g.defined() && !means[i].defined()) {
      means[i] = zeros_with_strides(g.shape(), g.dtype(), g.device(), g.strides());
    }
  }
  return means;
}

void Curvature::accumulate(std::vector<Slot>& slots, const std::vector<Tensor>& gradients,
                           const std::vector<Tensor>& estimates) {
  for (std::size_t i = 0; i < slots.size(); ++i) {
    Slot& slot = slots[i];
    if (!gradients[i].defined()) continue;
    if (!slot.parameter.grad().defined()) {  // Other hands may have dropped the gradient that these belonged to.
      slot.own_passes = 0;
      slot.curvature = {};
    }
    ++slot.own_passes;
    if (!estimates.empty() && estimates[i].defined()) add_or_keep(slot.curvature, estimates[i]);
  }
}

Tensor Curvature::check(const std::vector<Slot>& slots, Device device) {
  std::vector<Tensor> estimates;
  for (const Slot& slot : slots) {
    const Tensor& parameter = slot.parameter;
    if (!parameter.grad().defined()) continue;
    require(parameter.impl().edge.node->passes == slot.own_passes,
            "AdaHessian: the gradient of a parameter of shape {} came from another backward pass, which measured no "
            "curvature. Call zero_grad(), then optimizer.backward(loss) or hs::optim::backward(loss, {{...}}).",
            parameter.shape());
    require(!slot.curvature.defined() ||
                (slot.curvature.device() == device && slot.curvature.dtype() == parameter.grad().dtype()),
            "AdaHessian: the model was moved between backward and step. Call zero_grad(), then backward again.");
    estimates.push_back(slot.curvature);
  }
  return sum_of_squares(estimates, device);
}

}  // namespace halfstep::detail
