#include "halfstep/tests/support.h"

namespace test {

using hs::amp::GradScaler;

TEST_CASE("scaling saves a gradient that FP16 would lose, and hands it out true-valued", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device);
  const hs::amp::Autocast autocast(hs::float16);
  const auto loss = [&] { return hs::sum(hs::matmul(w, w)) * 0x1p-30; };
  CHECK(GradScaler({.enabled = false}).grad(loss(), {w})[0].item() == 0);
  CHECK(GradScaler().grad(loss(), {w})[0].item() == 0x1p-29);

  const Tensor activation = hs::matmul(w, w);
  const Tensor gradient = GradScaler().grad(hs::sum(activation) * 0x1p-30, {activation})[0];
  CHECK(gradient.dtype() == hs::float32);
  CHECK(gradient.item() == 0x1p-30);
}

TEST_CASE("with no optimizer, the scale counts passes", "[device]") {
  FOR_EACH_DEVICE();
  const GradScaler scaler({.init_scale = 8, .growth_interval = 2});
  const Tensor w = parameter({1}, device);
  const auto scale_after = [&](const Tensor& loss) {
    scaler.grad(loss, {w});
    return scaler.loss_scale();
  };
  CHECK(scale_after(w * 1) == 8);
  CHECK(scale_after(w * 1) == 16);
  CHECK(scale_after(hs::sqrt(w - 1)) == 8);
  CHECK(scale_after(hs::sqrt(w - 1)) == 4);
  CHECK(scale_after(w + inf) == 4);
  CHECK_FALSE(hs::all_finite(scaler.grad(w + inf, {w})));

  const GradScaler other;
  other.load_state_dict(scaler.state_dict());
  CHECK(other.loss_scale() == 4);
  check_error([&] { other.load_state_dict({}); }, {"'scale'"});
  check_error([] { GradScaler({.init_scale = 0}); }, {"GradScaler", ".init_scale", "got 0"});
}

TEST_CASE("S13: a bare backward through FP16 is refused, and assign writes all or nothing", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor a = parameter({1}, device);
  const Tensor b = parameter({2}, device);
  const hs::amp::Autocast autocast(hs::float16);
  const Tensor loss = hs::matmul(a, b);
  check_error([&] { hs::backward(loss); }, {"FP16", "optimizer.backward(loss)", "scaler.backward"});
  check_error([&] { hs::grad(loss, {a}); }, {"scaler.grad"});
  CHECK_FALSE(a.grad().defined());
  GradScaler({.enabled = false}).backward(loss);
  CHECK(a.grad().item() == 2);

  CHECK_FALSE(hs::assign({a, b}, {a - 1, b * inf}));
  check_close(hs::cat({a, b}), {1, 2}, 0);
}

TEST_CASE("H1: a Hessian-vector product is true-valued, even if the scale changes meanwhile", "[device]") {
  FOR_EACH_DEVICE();
  const GradScaler scaler({.growth_interval = GENERATE(1, 2000)});
  const Tensor w = parameter({2}, device);
  const Tensor first = scaler.grad(hs::pow(w, 3), {w}, {.create_graph = true})[0];
  const Tensor second = scaler.grad(first, {w}, {.create_graph = true})[0];
  CHECK(first.item() == 12);
  CHECK(second.item() == 12);
  CHECK(scaler.grad(second, {w})[0].item() == 6);
}

TEST_CASE("a pass through a create_graph pass that was not finite changes no scale", "[device]") {
  FOR_EACH_DEVICE();
  const GradScaler scaler;
  const Tensor w = parameter({1}, device);
  const hs::amp::Autocast autocast(hs::float16);
  const Tensor gradient = scaler.grad(hs::matmul(w, w) + hs::sqrt(w - 1), {w}, {.create_graph = true})[0];
  CHECK(scaler.loss_scale() == 32768);
  // tanh hides the infinity from the loss.
  CHECK_FALSE(hs::all_finite(scaler.grad(hs::tanh(gradient), {w})));
  CHECK(scaler.loss_scale() == 32768);
}

TEST_CASE("a manual update with assign trains in FP16", "[device]") {
  FOR_EACH_DEVICE();
  const SmallNet net(device);
  const GradScaler scaler({.init_scale = 0x1p21});
  const std::vector<Tensor> w = net.parameters();
  const hs::amp::Autocast autocast(hs::float16);
  const double start = net.loss().item();
  int refused = 0;
  for (int step = 0; step < 40; ++step) {
    std::vector<Tensor> next = scaler.grad(net.loss(), w);
    for (std::size_t i = 0; i < w.size(); ++i) next[i] = w[i] - 0.2 * next[i];
    refused += hs::assign(w, next) ? 0 : 1;
  }
  CHECK(refused > 0);
  CHECK(scaler.loss_scale() == 0x1p21 / (1 << refused));
  CHECK(net.loss().item() < start / 10);
}

TEST_CASE("a gradient penalty trains in FP16", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::Linear hidden(4, 16);
  hs::nn::Linear head(16, 1, {.bias = false});
  for (hs::nn::Linear* layer : {&hidden, &head}) layer->to(device);
  hs::optim::AdamW optimizer({hidden.weight, hidden.bias, head.weight}, {.lr = 0.02});
  const Tensor x = hs::randn({16, 4}, {.device = device, .requires_grad = true});
  const hs::amp::Autocast autocast(hs::float16);
  const auto penalty = [&] {
    const Tensor slope = optimizer.scaler().grad(hs::sum(head(hs::tanh(hidden(x)))), {x}, {.create_graph = true})[0];
    return hs::mean(hs::pow(hs::sqrt(hs::sum(slope * slope, 1)) - 1, 2));
  };
  for (int step = 0; step < 80; ++step) {
    const Tensor loss = penalty();
    if (step == 1) CHECK(loss.item() > 0.3);
    optimizer.backward(loss);
    optimizer.step();
  }
  CHECK(optimizer.steps() >= 76);
  CHECK(penalty().item() < 0.01);
  CHECK_FALSE(x.grad().defined());
}

}  // namespace test
