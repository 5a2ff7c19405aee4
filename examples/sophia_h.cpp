// A second-order optimizer of your own, from sophia_h.h, learns in FP16 whether a point lies inside a circle.
#include "sophia_h.h"

#include <iostream>

namespace hs = halfstep;

int main() {
  const hs::Tensor points = hs::randn({16384, 2});
  const hs::Tensor labels = hs::cast(hs::norm(points, 1) < 1.2, hs::int64);

  hs::nn::Sequential model;
  model.emplace<hs::nn::Linear>(2, 32);
  model.append(hs::silu);
  model.emplace<hs::nn::Linear>(32, 2);
  SophiaH optimizer(model.parameters(), {.lr = 0.02});
  optimizer.set_schedule(hs::optim::linear_schedule(256));

  for (const auto& [x, y] : hs::nn::batches(points, labels, {.size = 64})) {
    const hs::amp::Autocast autocast(hs::float16);
    optimizer.backward(hs::cross_entropy(model(x), y));
    optimizer.step();
  }
  std::cout << "accuracy " << hs::mean(hs::argmax(model(points), 1) == labels).item() << '\n';
}
