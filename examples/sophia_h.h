// Sophia-H (Liu et al., arXiv 2305.14342): momentum over a running estimate of the Hessian's diagonal, clipped to 1.
#pragma once

#include <halfstep/halfstep.h>

struct SophiaOptions {
  double lr = 1e-3;
  double weight_decay = 0;
  double beta1 = 0.96;
  double beta2 = 0.99;
  double gamma = 0.01;
  std::int64_t update_every = 10;
};

class SophiaH : public halfstep::optim::Optimizer {
 public:
  using Tensor = halfstep::Tensor;

  explicit SophiaH(const std::vector<Tensor>& parameters, const SophiaOptions& options = {})
      : Optimizer(parameters, {.name = "SophiaH",
                               .lr = options.lr,
                               .weight_decay = options.weight_decay,
                               .curvature = {{.update_every = options.update_every}},
                               .capturable = true}),
        options_(options) {}

 private:
  // Hutchinson's estimate: for z of random signs, the mean of z * Hz is the Hessian's diagonal.
  std::vector<Tensor> estimate_curvature(const halfstep::optim::BackwardGraph& graph) override {
    const std::vector<Tensor> z = graph.signs();
    std::vector<Tensor> estimates = graph.hessian_times(z);
    for (std::size_t i = 0; i < z.size(); ++i) estimates[i] = z[i] * estimates[i];
    return estimates;
  }

  void update(const std::vector<halfstep::optim::Update>& updates) override {
    for (const halfstep::optim::Update& u : updates) {
      const Tensor m = u.state("mean");
      const Tensor h = u.state("curvature");
      assign(m, lerp(u.gradient, m, options_.beta1));
      if (u.curvature.defined()) assign(h, lerp(u.curvature, h, options_.beta2));
      const Tensor direction = clamp(m / maximum(options_.gamma * h, 1e-12), -1, 1);
      assign(u.parameter, u.parameter - u.lr_on_device() * (direction + u.weight_decay * u.parameter));
    }
  }

  SophiaOptions options_;
};
