// MAML (Finn et al., 2017) learns first weights from which one step of gradient descent fits a new task: here, a sine
// of any height and phase. Its gradient goes through that step, and so is a second derivative, in FP16.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

struct Regressor : hs::nn::Sequential {
  Regressor() {
    emplace<hs::nn::Linear>(1, 40);
    append(hs::tanh);
    emplace<hs::nn::Linear>(40, 40);
    append(hs::tanh);
    emplace<hs::nn::Linear>(40, 1);
  }
};

int main() {
  const Regressor model;
  hs::optim::AdamW optimizer(model.parameters(), {.lr = 5e-3});

  // The loss on a new task, after a step of this length on ten of its points.
  const auto loss_after = [&](double length) {
    const hs::Tensor height = 1 + 2 * hs::rand({});
    const hs::Tensor phase = 3.14 * hs::rand({});
    const auto loss_with = [&](const hs::StateDict& weights) {
      const hs::Tensor x = 6 * hs::rand({10, 1}) - 3;
      return hs::mse_loss(hs::nn::functional_call(model, weights, x), height * hs::sin(x + phase));
    };
    const auto gradients = optimizer.scaler().grad(loss_with({}), model.parameters(), {.create_graph = true});
    hs::StateDict adapted;
    for (std::size_t i = 0; const auto& [name, weight] : model.named_parameters()) {
      adapted[name] = weight - length * gradients[i++];
    }
    return loss_with(adapted);
  };

  const hs::amp::Autocast autocast(hs::float16);
  for (int step = 0; step < 600; ++step) {
    for (int task = 0; task < 4; ++task) optimizer.backward(loss_after(0.03), {.weight = 0.25});
    optimizer.step();
  }
  for (const auto& [name, length] : {std::pair("unadapted", 0.0), {"adapted", 0.03}}) {
    double total = 0;
    for (int task = 0; task < 100; ++task) total += loss_after(length).item();
    std::cout << name << " loss " << total / 100 << '\n';
  }
}
