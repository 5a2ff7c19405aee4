// Lesson 3: prints the tape of a small network for Graphviz. With an argument, there is no autocast.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) {
  const hs::nn::Linear first(64, 256, {.bias = false});
  const hs::nn::Linear second(256, 10, {.bias = false});
  const hs::Tensor x = hs::randn({32, 64});
  const hs::Tensor labels = hs::randint(0, 10, {32});

  const hs::amp::Autocast autocast(hs::float16, {.enabled = argc == 1});
  std::cout << hs::draw_tape(hs::cross_entropy(second(hs::tanh(first(x))), labels));
}
