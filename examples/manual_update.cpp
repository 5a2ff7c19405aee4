// Fits a line in FP16 with no optimizer: `grad`, then `assign`.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main() {
  const hs::Tensor x = hs::randn({256, 3});
  const hs::Tensor y = hs::linear(x, hs::tensor({2, -1, 0.5}, {1, 3}), hs::tensor({3}, {1}));
  const std::vector<hs::Tensor> w = {hs::zeros({1, 3}, {.requires_grad = true}),
                                     hs::zeros({1}, {.requires_grad = true})};

  const hs::amp::GradScaler scaler;
  int skipped = 0;
  for (int step = 0; step < 100; ++step) {
    const hs::amp::Autocast autocast(hs::float16);
    // These gradients are true-valued: the scaler has divided its scale out again.
    std::vector<hs::Tensor> next = scaler.grad(hs::mse_loss(hs::linear(x, w[0], w[1]), y), w);
    for (std::size_t i = 0; i < w.size(); ++i) next[i] = w[i] - 0.1 * next[i];
    if (!hs::assign(w, next)) ++skipped;  // They overflowed, so nothing was written and the scale has halved.
  }
  std::cout << w[0] << '\n'
            << w[1] << "\nskipped " << skipped << "\nloss " << hs::mse_loss(hs::linear(x, w[0], w[1]), y).item()
            << '\n';
}
