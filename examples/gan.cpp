// A Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017), in FP16. The penalty is a gradient inside a loss,
// and each of the two optimizers has a scale of its own.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

struct Network : hs::nn::Sequential {
  Network(int inputs, int outputs) {
    emplace<hs::nn::Linear>(inputs, 32);
    append(hs::silu);
    emplace<hs::nn::Linear>(32, 32);
    append(hs::silu);
    emplace<hs::nn::Linear>(32, outputs);
  }
};

int main() {
  constexpr int batch = 128;
  const hs::Tensor centre = hs::tensor({2, -1}, {2});
  Network generator(4, 2);
  Network critic(2, 1);
  hs::optim::AdamW for_generator(generator.parameters(), {.lr = 1e-3, .beta1 = 0, .beta2 = 0.9});
  hs::optim::AdamW for_critic(critic.parameters(), {.lr = 5e-3, .beta1 = 0, .beta2 = 0.9});
  for_generator.set_schedule(hs::optim::linear_schedule(400));

  for (int step = 0; step < 2000; ++step) {
    const hs::amp::Autocast autocast(hs::float16);
    const hs::Tensor real = centre + 0.5 * hs::randn({batch, 2});
    const hs::Tensor fake = generator(hs::randn({batch, 4}));
    if (step % 5 == 4) {
      for_generator.backward(-hs::mean(critic(fake)));  // It leaves the critic's gradients alone.
      for_generator.step();
    }
    const hs::Tensor between = hs::lerp(real, hs::detach(fake), hs::rand({batch, 1})).set_requires_grad();
    const hs::Tensor gradients =
        for_critic.scaler().grad(hs::sum(critic(between)), {between}, {.create_graph = true})[0];
    const hs::Tensor penalty = hs::mean(hs::pow(hs::norm(gradients, 1) - 1, 2));
    for_critic.backward(hs::mean(critic(hs::detach(fake))) - hs::mean(critic(real)) + 0.1 * penalty);
    for_critic.step();
  }

  const hs::Tensor samples = generator(hs::randn({4096, 4}));
  std::cout << "spread " << hs::sqrt(hs::mean(hs::var(samples, 0))).item() << "\ndistance "
            << hs::norm(hs::mean(samples, 0) - centre).item() << '\n';
}
