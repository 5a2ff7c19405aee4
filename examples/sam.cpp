// Sharpness-aware minimisation (Foret et al., 2021) takes its gradient a short way uphill, and so prefers a minimum
// whose whole neighbourhood is low. The Hessian's largest eigenvalue shows whether it has found a flatter one.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

double sharpness_after_training(double radius) {
  hs::manual_seed(0);
  const hs::Tensor points = hs::randn({128, 2});
  const hs::Tensor noisy = hs::norm(points, 1) + 0.3 * hs::randn({128});
  const hs::Tensor labels = hs::cast(noisy > 1.2, hs::int64);
  hs::nn::Sequential model;
  model.emplace<hs::nn::Linear>(2, 64);
  model.append(hs::tanh);
  model.emplace<hs::nn::Linear>(64, 2);
  const auto loss_with = [&](const hs::StateDict& weights) {
    return hs::cross_entropy(hs::nn::functional_call(model, weights, points), labels);
  };

  hs::optim::AdamW optimizer(model.parameters(), {.lr = 0.02});
  for (int step = 0; step < 500; ++step) {
    const hs::amp::Autocast autocast(hs::float16);
    const std::vector<hs::Tensor> uphill = optimizer.scaler().grad(loss_with({}), model.parameters());
    hs::Tensor squares = hs::full({}, 1e-24);
    for (const hs::Tensor& part : uphill) squares = squares + hs::sum(part * part);
    // The weights themselves stay where they are, so there is no move to undo. If that pass overflowed, the loss below
    // is NaN, and the step is skipped.
    hs::StateDict moved;
    for (std::size_t i = 0; const auto& [name, weight] : model.named_parameters()) {
      moved[name] = weight + radius * uphill[i++] / hs::sqrt(squares);
    }
    optimizer.backward(loss_with(moved));
    optimizer.step();
  }
  const auto loss_of = [&](std::int64_t /*batch*/) { return loss_with({}); };
  return hs::curvature::Hessian(model.parameters(), loss_of, {.dtype = hs::float16}).top_eigenvalues(1)[0];
}

int main() {
  std::cout << "sharpness of AdamW " << sharpness_after_training(0) << '\n';
  std::cout << "sharpness of SAM " << sharpness_after_training(0.5) << '\n';
}
