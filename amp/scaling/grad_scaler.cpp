#include "halfstep/amp/scaling/grad_scaler.h"

#include "halfstep/amp/scaling/scaler.h"
#include "halfstep/autograd/grad_steps.h"

namespace halfstep::amp {

GradScaler::GradScaler(const GradScalerOptions& options) : impl_(std::make_shared<detail::Scaler>(options)) {}

void GradScaler::backward(const Tensor& loss, const BackwardOptions& options) const {
  detail::Pass pass = detail::plan_backward(loss);
  detail::deliver(pass, impl_->run(pass, {.retain_graph = options.retain_graph}).gradients);
}

std::vector<Tensor> GradScaler::grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                                     const GradOptions& options) const {
  detail::Pass pass = detail::plan_grad(outputs, inputs, options);
  return detail::with_zeros(impl_
                                ->run(pass, {.grad_outputs = options.grad_outputs,
                                             .create_graph = options.create_graph,
                                             .retain_graph = options.retain_graph.value_or(options.create_graph)})
                                .gradients,
                            inputs);
}

std::vector<Tensor> GradScaler::grad(const Tensor& output, const std::vector<Tensor>& inputs,
                                     const GradOptions& options) const {
  return grad(std::vector{output}, inputs, options);
}

double GradScaler::loss_scale() const { return impl_->enabled() ? impl_->read().scale : 1; }

StateDict GradScaler::state_dict() const {
  StateDict state;
  impl_->save(state, "");
  return state;
}

void GradScaler::load_state_dict(const StateDict& state) const { impl_->write(impl_->parse(state, "")); }

}  // namespace halfstep::amp
