// Mean teacher (Tarvainen and Valpola, 2017). A student learns from a few labels, and from agreeing with a moving
// average of itself on points that have none. Two models, two losses and clipping need no care for the loss scale.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

struct Classifier : hs::nn::Sequential {
  Classifier() {
    emplace<hs::nn::Linear>(2, 32);
    emplace<hs::nn::BatchNorm1d>(32);
    append(hs::relu);
    emplace<hs::nn::Linear>(32, 2);
  }
};

int main() {
  // Two rings, of radius 1 and 2.
  const hs::Tensor rings = hs::randint(2, {1024});
  const hs::Tensor directions = hs::randn({1024, 2});
  const hs::Tensor points = directions / hs::norm(directions, 1, {.keepdim = true}) * hs::unsqueeze(rings + 1, 1);
  const auto shaken = [&] { return points + 0.1 * hs::randn_like(points); };
  constexpr int labelled = 64;

  Classifier student;
  Classifier teacher;
  teacher.load_state_dict(student.state_dict());
  teacher.freeze();
  hs::optim::SGD optimizer(student.parameters(), {.lr = 0.1, .momentum = 0.9});
  for (int step = 0; step < 300; ++step) {
    const hs::amp::Autocast autocast(hs::float16);
    const hs::Tensor logits = student(shaken());
    const hs::Tensor known = hs::cross_entropy(hs::narrow(logits, 0, 0, labelled), hs::narrow(rings, 0, 0, labelled));
    const hs::Tensor agreement = hs::mse_loss(hs::softmax(logits, 1), hs::softmax(teacher(shaken()), 1));
    optimizer.backward(known + step / 100.0 * agreement);
    hs::optim::clip_grad_norm(student.parameters(), 1);
    if (optimizer.step().applied()) hs::nn::ema_update(teacher, student, 0.95);
  }
  std::cout << "accuracy " << hs::mean(hs::argmax(teacher(points), 1) == rings).item() << '\n';
}
