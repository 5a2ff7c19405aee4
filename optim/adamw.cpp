#include "halfstep/optim/adamw.h"

#include <cmath>

#include "halfstep/optim/fused_update.h"

namespace halfstep::optim {

AdamW::AdamW(const std::vector<Tensor>& parameters, const AdamWOptions& options,
             const std::optional<amp::GradScaler>& scaler)
    : Optimizer(parameters, {"AdamW", options.lr, options.weight_decay, options.max_grad_norm}, scaler),
      options_(options) {
  detail::check_adam_options("AdamW", options);
  core().is_fused = true;
  core().is_lean = options.lean;
}

void AdamW::update(const std::vector<Update>& updates) {
  const AdamWOptions& o = options_;
  const auto twin = [&](const Update& u, double steps, double /*curved_steps*/) {
    const Tensor m = u.state("mean");
    const Tensor v = u.state("mean_square");
    assign(m, o.beta1 * m + (1 - o.beta1) * u.gradient);
    assign(v, o.beta2 * v + (1 - o.beta2) * u.gradient * u.gradient);
    const Tensor direction = m / (1 - std::pow(o.beta1, steps)) / (sqrt(v / (1 - std::pow(o.beta2, steps))) + o.eps);
    assign(u.parameter, u.parameter - u.lr * (direction + u.weight_decay * u.parameter));
  };
  const auto describe_state = [](const Update& u, kernels::Parameter& described) {
    described.first = detail::moment(u, "mean");
    described.second = detail::moment(u, "mean_square");
  };
  detail::FusedUpdate{kernels::AdamW{o.beta1, o.beta2, o.eps}, describe_state, twin}.run(core(), updates);
}

}  // namespace halfstep::optim
