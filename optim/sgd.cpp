#include "halfstep/optim/sgd.h"

#include "halfstep/optim/fused_update.h"

namespace halfstep::optim {

SGD::SGD(const std::vector<Tensor>& parameters, const SGDOptions& options, const std::optional<amp::GradScaler>& scaler)
    : Optimizer(parameters, {"SGD", options.lr, options.weight_decay, options.max_grad_norm}, scaler),
      options_(options) {
  require_not_negative("SGD", "momentum", options.momentum);
  require_fraction("SGD", "dampening", options.dampening);
  require(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
          "SGD: .nesterov needs a .momentum above 0 and no .dampening, got {} and {}", options.momentum,
          options.dampening);
  core().is_fused = true;
  core().is_lean = options.lean;
}

void SGD::update(const std::vector<Update>& updates) {
  const SGDOptions& o = options_;
  const auto twin = [&](const Update& u, double steps, double /*curved_steps*/) {
    Tensor g = u.gradient + u.weight_decay * u.parameter;
    if (o.momentum > 0) {
      const Tensor v = u.state("momentum");
      assign(v, steps == 1 ? g : o.momentum * v + (1 - o.dampening) * g);
      g = o.nesterov ? g + o.momentum * v : v;
    }
    assign(u.parameter, u.parameter - u.lr * g);
  };
  const auto describe_state = [&](const Update& u, kernels::Parameter& described) {
    if (o.momentum > 0) described.first = detail::moment(u, "momentum");
  };
  detail::FusedUpdate{kernels::Sgd{o.momentum, o.dampening, o.nesterov}, describe_state, twin}.run(core(), updates);
}

}  // namespace halfstep::optim
