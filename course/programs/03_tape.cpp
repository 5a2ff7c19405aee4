// Lesson 3: the tape keeps the weight itself, and notices when it changes. With an argument, backward comes first.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) try {
  const bool fixed = argc > 1;
  const hs::Tensor w = hs::full({}, 3, {.requires_grad = true});
  const hs::Tensor loss = w * w;

  if (!fixed) hs::assign(w, 0.5 * w);
  hs::backward(loss);
  if (fixed) hs::assign(w, 0.5 * w);
  std::cout << "The gradient of the loss at 3 is " << w.grad().item() << '\n';
} catch (const hs::Error& error) {
  std::cout << error.what() << '\n';
  return 1;
}
