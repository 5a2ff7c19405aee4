// Lesson 7: a step does not fit in its memory, even in FP16. With an argument, activations are recomputed.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) try {
  const bool fixed = argc > 1;
  hs::nn::Sequential model;
  for (int b = 0; b < 6; ++b) {
    auto& block = model.emplace<hs::nn::Sequential>();
    for (int layer = 0; layer < 6; ++layer) {
      block.emplace<hs::nn::Linear>(64, 64);
      block.append(hs::tanh);
    }
  }
  model.recompute(fixed);
  hs::optim::AdamW optimizer(model.parameters());
  const hs::Tensor x = hs::randn({8192, 64});

  hs::set_num_threads(1);  // Each thread takes a workspace, and the limit should mean the same on every machine.
  hs::set_memory_limit(x.device(), 32 << 20);
  const hs::amp::Autocast autocast(hs::float16);
  for (int step = 0; step < 2; ++step) {
    optimizer.backward(hs::mse_loss(model(x), x));
    optimizer.step();
  }
  std::cout << "At its peak, the step held " << to_string(hs::memory_stats().at_peak) << '\n';
} catch (const hs::OutOfMemory& error) {
  std::cout << error.what() << '\n';
  return 1;
}
