// Lesson 9: one layer of a T5 outgrows FP16, and no loss scale helps. With an argument, it is found and kept in FP32.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) try {
  const bool fixed = argc > 1;
  hs::nn::T5 model({.vocab_size = 32, .d_model = 16, .d_kv = 8, .d_ff = 32, .num_layers = 2, .num_heads = 2});
  // Training in BF16 gives no reason to keep results small, since a norm follows each of them.
  for (const auto& [name, weight] : model.named_parameters()) {
    if (name == "encoder.block.1.layer.1.DenseReluDense.wo.weight") hs::assign(weight, 8e4 * weight);
  }
  const hs::Tensor tokens = hs::randint(2, 32, {4, 8});
  const auto loss_of = [&] { return model.loss(tokens, tokens); };

  hs::optim::AdamW optimizer(model.parameters());
  const auto amp = hs::amp::initialize(model);
  double loss = 0;
  for (int step = 0; step < 60; ++step) {
    if (fixed) {
      loss = optimizer.step(amp, loss_of).loss();
    } else {
      const hs::amp::Autocast autocast(hs::float16);
      const hs::Tensor result = loss_of();
      optimizer.backward(result);
      optimizer.step();
      loss = result.item();
    }
  }
  for (const hs::amp::Promotion& promotion : amp.promotions()) std::cout << promotion.reason << '\n';
  std::cout << "The loss is " << loss << '\n';
} catch (const hs::Error& error) {
  std::cout << error.what() << '\n';
  return 1;
}
