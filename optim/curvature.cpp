#include "halfstep/optim/curvature.h"

#include "halfstep/autograd/grad_steps.h"
#include "halfstep/core/capture.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep {

using namespace detail;

Tensor optim::BackwardGraph::signs_for(std::size_t parameter, std::int64_t probe) const {
  const Tensor& like = gradients_.at(parameter);
  Tensor z = counted_as(&MemoryUse::gradients, empty(like.shape(), like.dtype(), like.device(), like.strides()));
  apply_signs(z, parameter, probe, 0);
  return z;
}

// Each set has a Philox stream of its own, and each parameter its own part of that.
void optim::BackwardGraph::apply_signs(const Tensor& tensor, std::size_t parameter, std::int64_t probe,
                                       double factor) const {
  const std::int64_t probes = curvature_->options.probes;
  require(probe >= 0 && probe < probes, "{}: there is no probe {}, since its CurvatureOptions have .probes = {}",
          curvature_->optimizer, probe, probes);
  const Philox philox{curvature_->seed, std::uint64_t{1} << 63 | (step_ * probes + probe),
                      std::uint64_t{slots_[parameter]} << 40,
                      graph_inputs() != nullptr ? &graph_inputs()->probes : nullptr};
  const kernels::RandomFill job{
      .kind = kernels::RandomFill::Kind::signs, .out = flat_of(tensor), .philox = philox, .factor = factor};
  if (tensor.numel() > 0) backend_of(tensor).run(job);
}

std::vector<Tensor> optim::BackwardGraph::signs(std::int64_t probe) const {
  std::vector<Tensor> all(parameters_.size());
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = signs_for(i, probe);
  return all;
}

std::vector<Tensor> optim::BackwardGraph::hessian_times(std::vector<Tensor> vectors,
                                                        const halfstep::BackwardOptions& options) const {
  require(vectors.size() == parameters_.size(), "hessian_times: needs a vector for each of {} parameters, got {}",
          parameters_.size(), vectors.size());
  ScaledRun run = *run_;
  run.retain_graph = run.retain_graph || options.retain_graph;
  std::vector<Tensor> varying;  // A gradient that is off the tape is a constant.
  for (std::size_t i = 0; i < vectors.size(); ++i) {
    require(vectors[i].shape() == parameters_[i].shape() && vectors[i].device() == parameters_[i].device(),
            "hessian_times: vector {} must have shape {} on {}, got {} on {}", i, parameters_[i].shape(),
            parameters_[i].device(), vectors[i].shape(), vectors[i].device());
    if (!gradients_[i].requires_grad()) continue;
    varying.push_back(gradients_[i]);
    run.grad_outputs.push_back(std::move(vectors[i]));
  }
  if (varying.empty()) return with_zeros(std::vector<Tensor>(vectors.size()), parameters_);
  Pass pass("hessian_times", varying, parameters_);
  return with_zeros(curvature_->scaler.impl().run(pass, std::move(run)).gradients, parameters_);
}

namespace detail {

Curvature::Curvature(std::string optimizer, const optim::CurvatureOptions& options)
    : optimizer(std::move(optimizer)), options(options) {
  require_positive(this->optimizer, "probes", static_cast<double>(options.probes));
  require_positive(this->optimizer, "update_every", static_cast<double>(options.update_every));
  scaler.impl().attach();
}

std::vector<Tensor> Curvature::estimate(const std::vector<Slot>& slots, const std::vector<Tensor>& gradients,
                                        std::int64_t step, const ScaledRun& run, const Estimator& estimator) const {
  optim::BackwardGraph graph;
  graph.curvature_ = this;
  graph.run_ = &run;
  graph.step_ = step;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (!gradients[i].defined()) continue;
    graph.slots_.push_back(i);
    graph.parameters_.push_back(slots[i].parameter);
    graph.gradients_.push_back(gradients[i]);
  }
  std::vector<Tensor> found = estimator(graph);
  require(found.size() == graph.slots_.size(),
          "{}: estimate_curvature must give a tensor for each of {} parameters, got {}", optimizer, graph.slots_.size(),
          found.size());

  std::vector<Tensor> estimates(slots.size());
  for (std::size_t k = 0; k < found.size(); ++k) {
    const Tensor& like = graph.gradients_[k];
    require(found[k].shape() == like.shape() && found[k].device() == like.device(),
            "{}: its curvature {} must have shape {} on {}, got {} on {}", optimizer, k, like.shape(), like.device(),
            found[k].shape(), found[k].device());
    const bool fits = found[k].is_sole_owner() &&
                      (found[k].dtype() == like.dtype() || found[k].dtype() == widened(like.dtype())) &&
                      has_strides(found[k], like.strides());
    estimates[graph.slots_[k]] = fits ? found[k] : copy_of(found[k], like.dtype(), like.strides());
  }
  return estimates;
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
    if (estimates.empty() || !estimates[i].defined()) continue;
    add_to_total(slot.curvature, estimates[i]);
  }
}

Tensor Curvature::check(const std::vector<Slot>& slots, Device device) const {
  std::vector<Tensor> estimates;
  for (const Slot& slot : slots) {
    const Tensor& parameter = slot.parameter;
    if (!parameter.grad().defined()) continue;
    require(parameter.impl().edge.node->passes == slot.own_passes,
            "{}: the gradient of a parameter of shape {} came from another backward pass, which measured no "
            "curvature. Call zero_grad(), then optimizer.backward(loss) or hs::optim::backward(loss, {{...}}).",
            optimizer, parameter.shape());
    require(!slot.curvature.defined() ||
                (slot.curvature.device() == device && widened(slot.curvature.dtype()) == widened(parameter.dtype())),
            "{}: the model was moved between backward and step. Call zero_grad(), then backward again.", optimizer);
    estimates.push_back(slot.curvature);
  }
  return sum_of_squares(estimates, device);
}

}  // namespace detail
}  // namespace halfstep
