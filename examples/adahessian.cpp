// A model of your own learns which quadrant a point lies in, in FP16, with a second-order optimizer.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

struct Mlp : hs::nn::Layer<Mlp> {
  hs::nn::Linear hidden{2, 32}, head{32, 4};
  Mlp() {
    add("hidden", hidden);
    add("head", head);
  }
  hs::Tensor forward(const hs::Tensor& x) { return head(hs::tanh(hidden(x))); }
};

int main() {
  const hs::Device device = hs::Device::best();
  const hs::Tensor points = hs::randn({4096, 2}, {.device = device});
  const hs::Tensor labels = (hs::select(points, 1, 0) > 0) * 2 + (hs::select(points, 1, 1) > 0);

  Mlp model;
  model.to(device);
  hs::optim::AdaHessian optimizer(model.parameters(), {.lr = 0.15});
  for (const auto& [x, y] : hs::nn::batches(points, labels, {.size = 128})) {
    const hs::amp::Autocast autocast(hs::float16);
    optimizer.backward(hs::cross_entropy(model(x), y));
    optimizer.step();
  }

  const double accuracy = hs::mean(hs::argmax(model(points), 1) == labels).item();
  std::cout << model.summary() << "trace " << optimizer.hessian_trace() << "\naccuracy " << accuracy << '\n';
  return accuracy > 0.9 ? 0 : 1;
}
