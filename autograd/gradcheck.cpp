#include "halfstep/autograd/gradcheck.h"

#include <cmath>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/grad.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/core/check.h"
#include "halfstep/core/random.h"

namespace halfstep {
namespace {

using Function = std::function<Tensor(const std::vector<Tensor>&)>;

Tensor noise_like(const Tensor& x) { return randn(x.shape(), {.dtype = float64, .device = x.device()}); }

/// A random scalar function of y. It is not linear, so the cotangent that it sends back depends on the inputs, and the
/// next order also tests how each derivative responds to its cotangent.
Tensor condense(const Tensor& y) {
  const Tensor linear = noise_like(y);
  return sum(y * (linear + noise_like(y) * y / 16));
}

std::vector<Tensor> tracked(std::vector<Tensor> inputs) {
  std::erase_if(inputs, [](const Tensor& input) { return !input.requires_grad(); });
  return inputs;
}

/// A scalar that involves the derivatives of `function` up to order `depth`.
Tensor contract(const Function& function, const std::vector<Tensor>& inputs, int depth) {
  manual_seed(1);
  Tensor value = condense(function(inputs));
  for (int level = 0; level < depth; ++level) {
    const std::vector<Tensor> gradients = grad(value, tracked(inputs), {.create_graph = true, .allow_unused = true});
    value = condense(gradients[0]);
    for (std::size_t i = 1; i < gradients.size(); ++i) value = value + condense(gradients[i]);
  }
  return value;
}

// A loss scale multiplies the cotangent, and is divided out again. That is only right if the derivative is linear.
void check_linearity(const Function& function, const std::vector<Tensor>& inputs, const GradcheckOptions& options) {
  constexpr double scale = -65536;
  manual_seed(1);
  const Tensor y = function(inputs);
  const auto back = [&](const Tensor& cotangent) {
    return grad(y, tracked(inputs), {.grad_outputs = {cotangent}, .retain_graph = true, .allow_unused = true});
  };
  const Tensor u = noise_like(y);
  const Tensor v = noise_like(y);
  const std::vector<Tensor> of_u = back(u);
  const std::vector<Tensor> of_v = back(v);
  const std::vector<Tensor> of_both = back(scale * (u + v));
  for (std::size_t i = 0; i < of_both.size(); ++i) {
    const Tensor expected = of_u[i] + of_v[i];
    const double error = norm(of_both[i] / scale - expected).item();
    require(!(error > options.atol + options.rtol * norm(expected).item()),
            "gradcheck: the derivative for an input of shape {} is not linear in its cotangent, so a loss scale would "
            "change it. Clip or normalise gradients after the backward pass, and not inside it.",
            expected.shape());
  }
}

void check_order(const Function& function, const std::vector<Tensor>& inputs, int order,
                 const GradcheckOptions& options) {
  const std::vector<Tensor> gradients =
      grad(contract(function, inputs, order - 1), tracked(inputs), {.allow_unused = true});
  auto gradient = gradients.begin();
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].requires_grad()) continue;
    manual_seed(2 + i);
    const Tensor direction = noise_like(inputs[i]);
    const auto moved_by = [&](double step) {
      std::vector<Tensor> moved = inputs;
      moved[i] = detach(inputs[i] + step * direction).set_requires_grad();
      return contract(function, moved, order - 1).item();
    };
    const double numeric = (moved_by(options.eps) - moved_by(-options.eps)) / (2 * options.eps);
    const double analytic = sum(*gradient++ * direction).item();
    require(std::abs(analytic - numeric) <= options.atol + options.rtol * std::abs(numeric),
            "gradcheck: derivative {} for input {}, of shape {}, gives {:.10g} where finite differences give {:.10g}",
            order, i, inputs[i].shape(), analytic, numeric);
  }
}

}  // namespace

bool gradcheck(const Function& function, const std::vector<Tensor>& inputs, const GradcheckOptions& options) {
  require_positive("gradcheck", "order", options.order);
  require_positive("gradcheck", "eps", options.eps);
  require(!tracked(inputs).empty(), "gradcheck: no input requires a gradient. Call set_requires_grad(true) on one.");
  for (const Tensor& input : tracked(inputs)) {
    require(input.dtype() == float64, "gradcheck: finite differences need float64 inputs, got {}", input.dtype());
  }
  const detail::ContextGuard guard({.recording = true});
  const detail::RngGuard rng_guard;
  check_linearity(function, inputs, options);
  for (int order = 1; order <= options.order; ++order) check_order(function, inputs, order, options);
  return true;
}

}  // namespace halfstep
