// Lesson 5: the second backward pass overflows at the scale that suits the first. With an argument, it has its own.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) {
  const bool fixed = argc > 1;
  const hs::amp::GradScaler first({.init_scale = 4096});
  const hs::amp::GradScaler second({.init_scale = fixed ? 1.0 : 4096.0});

  // The loss is (10 w)^2, whose slope is 200 w and whose curvature is 200.
  const hs::Tensor w = hs::full({1, 1}, 0.001, {.requires_grad = true});
  const hs::amp::Autocast autocast(hs::float16);
  const hs::Tensor loss = hs::sum(hs::pow(hs::linear(hs::full({1, 1}, 10), w), 2));

  const hs::Tensor slope = first.grad(loss, {w}, {.create_graph = true})[0];
  const hs::Tensor curvature = second.grad(slope, {w})[0];
  std::cout << "The slope is " << slope.item() << ", and the curvature " << curvature.item() << '\n';
  return hs::all_finite(curvature) ? 0 : 1;
}
