// Lesson 5: a small gradient becomes zero in FP16. With an argument, the loss is scaled.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) {
  const bool fixed = argc > 1;
  const hs::amp::GradScaler scaler({.enabled = fixed});

  // A mean over a hundred million tokens would send each of them a gradient about this small.
  const hs::Tensor w = hs::ones({1, 1}, {.requires_grad = true});
  const hs::amp::Autocast autocast(hs::float16);
  const hs::Tensor loss = 1e-8 * hs::sum(hs::linear(hs::ones({1, 1}), w));

  const double gradient = scaler.grad(loss, {w})[0].item();
  std::cout << "At loss scale " << scaler.loss_scale() << ", a gradient of 1e-08 arrives as " << gradient << '\n';
  return gradient > 0 ? 0 : 1;
}
