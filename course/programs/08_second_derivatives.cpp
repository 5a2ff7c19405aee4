// Lesson 8: one loss scale cannot serve both passes. With an argument, the second is left to find its own scales.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) {
  const bool fixed = argc > 1;
  const hs::amp::GradScaler scaler({.enabled = false});

  // The loss is (10 w)^2, whose gradient is 200 w and whose curvature is 200.
  const hs::Tensor w = hs::full({1, 1}, 0.001, {.requires_grad = true});
  const hs::amp::Autocast autocast(hs::float16);
  const hs::Tensor x = hs::full({1, 1}, 10);
  const hs::Tensor y = hs::linear(x, w);

  // By the chain rule, the gradient is 2 y x. Written by hand, it is just another FP16 result, whose gradient needs a
  // scale.
  constexpr double scale = 4096;
  const hs::Tensor gradient =
      fixed ? scaler.grad(hs::sum(hs::pow(y, 2)), {w}, {.create_graph = true})[0] : hs::linear(2 * y, x);
  const hs::Tensor curvature = scaler.grad(scale * hs::cast(gradient, hs::float32), {w})[0] / scale;
  std::cout << "The gradient is " << gradient.item() << ", and the curvature " << curvature.item() << '\n';
  return hs::all_finite(curvature) ? 0 : 1;
}
