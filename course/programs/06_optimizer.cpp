// Lesson 6: an FP16 weight forgets small steps. With an argument, an optimizer takes them on an FP32 master.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) {
  const bool fixed = argc > 1;
  constexpr double lr = 0.0004;
  const hs::Tensor w = hs::ones({}, {.dtype = hs::float16, .requires_grad = true});
  hs::optim::SGD optimizer({w}, {.lr = lr, .momentum = 0}, hs::amp::GradScaler({.init_scale = 1024}));

  for (int step = 0; step < 1000; ++step) {
    const hs::Tensor loss = -hs::cast(w, hs::float32);  // Its gradient is -1, so each step should add lr.
    if (fixed) {
      optimizer.backward(loss);
      optimizer.step();
    } else {
      hs::assign(w, w - lr * hs::grad(loss, {w})[0]);
    }
  }
  std::cout << "1 plus a thousand steps of 0.0004 is " << w.item() << " in " << w.dtype() << '\n';
  return w.item() > 1.39 ? 0 : 1;
}
