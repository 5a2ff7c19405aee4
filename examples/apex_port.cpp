// A training script for Apex, ported. Each comment is the line that it replaces. The argument is the level: O2 by
// default.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** argv) {
  // Stripes that run down or across, in noise.
  const hs::Tensor labels = hs::randint(2, {512});
  const hs::Tensor lines = hs::randn({512, 1, 1, 8});
  const hs::Tensor images = hs::where(hs::reshape(labels, {-1, 1, 1, 1}) == 1, lines, hs::transpose(lines, 2, 3)) +
                            0.3 * hs::randn({512, 1, 8, 8});

  // model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), ...)
  hs::nn::Sequential model;
  model.emplace<hs::nn::Conv2d>(1, 8, 3);
  model.emplace<hs::nn::BatchNorm2d>(8);
  model.append(hs::relu);
  model.append([](const hs::Tensor& x) { return hs::adaptive_avg_pool2d(x, 1); });
  model.append([](const hs::Tensor& x) { return hs::flatten(x, 1); });
  model.emplace<hs::nn::Linear>(8, 2);

  // optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
  hs::optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
  // model, optimizer = amp.initialize(model, optimizer, opt_level=level)
  const auto amp = hs::amp::initialize(model, optimizer, argc > 1 ? argv[1] : "O2");

  for (int epoch = 0; epoch < 6; ++epoch) {
    for (const auto& [x, y] : hs::nn::batches(images, labels, {.size = 32})) {
      const auto autocast = amp.autocast();
      // with amp.scale_loss(F.cross_entropy(model(x), y), optimizer) as scaled: scaled.backward()
      optimizer.backward(hs::cross_entropy(model(x), y));
      // clip_grad_norm_(amp.master_params(optimizer), 5)
      hs::optim::clip_grad_norm(model.parameters(), 5);
      // optimizer.step(); optimizer.zero_grad()
      optimizer.step();
    }
  }

  model.eval();
  const hs::NoGrad no_grad;
  std::cout << "accuracy " << hs::mean(hs::argmax(amp.run([&] { return model(images); }), 1) == labels).item() << '\n';
}
