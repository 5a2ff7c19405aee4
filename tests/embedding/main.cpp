// Learns which quadrant a point lies in, in FP16, with a second-order optimizer. It fails if it does not learn.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

namespace {

struct Mlp : hs::nn::Layer<Mlp> {
  hs::nn::Linear hidden{2, 32}, head{32, 4};
  Mlp() {
    add("hidden", hidden);
    add("head", head);
  }
  hs::Tensor forward(const hs::Tensor& x) { return head(hs::tanh(hidden(x))); }
};

}  // namespace

int main() {
  const hs::Device device = hs::Device::best();
  const hs::Tensor points = hs::randn({4096, 2});
  const hs::Tensor labels = (hs::select(points, 1, 0) > 0) * 2 + (hs::select(points, 1, 1) > 0);

  Mlp model;
  model.to(device);
  hs::optim::AdaHessian optimizer(model.parameters(), {.lr = 0.15});
  for (const auto& [x, y] : hs::nn::batches(points, labels, {.size = 128, .device = device})) {
    const hs::amp::Autocast autocast(hs::float16);
    optimizer.backward(hs::cross_entropy(model(x), y));
    optimizer.step();
  }

  const hs::Tensor guesses = hs::to(hs::argmax(model(hs::to(points, device)), 1), hs::Device::cpu());
  const double accuracy = hs::mean(guesses == labels).item();
  std::cout << "accuracy " << accuracy << '\n';
  return accuracy > 0.9 ? 0 : 1;
}
