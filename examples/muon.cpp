// An optimizer of your own, from muon.h, learns in FP16 whether an image has more stripes across or down.
#include "muon.h"

#include <iostream>

namespace hs = halfstep;

int main() {
  const hs::Tensor labels = hs::randint(2, {2048});
  const hs::Tensor stripes =
      hs::where(hs::reshape(labels == 0, {-1, 1, 1, 1}), hs::randn({2048, 1, 6, 1}), hs::randn({2048, 1, 1, 6}));
  const hs::Tensor images = stripes + 0.3 * hs::randn(stripes.shape());

  hs::nn::Sequential model;
  const auto& conv = model.emplace<hs::nn::Conv2d>(1, 8, 3);
  model.append([](const hs::Tensor& x) { return hs::mean(hs::relu(x), {2, 3}); });
  const auto& head = model.emplace<hs::nn::Linear>(8, 2);
  Muon for_matrices({conv.weight, head.weight}, {.lr = 0.1});
  hs::optim::AdamW for_vectors({conv.bias, head.bias}, {.lr = 0.01});

  for (const auto& [x, y] : hs::nn::batches(images, labels, {.size = 32})) {
    const hs::amp::Autocast autocast(hs::float16);
    hs::optim::backward(hs::cross_entropy(model(x), y), {for_matrices, for_vectors});
    for_matrices.step();
    for_vectors.step();
  }
  std::cout << "accuracy " << hs::mean(hs::argmax(model(images), 1) == labels).item() << '\n';
}
