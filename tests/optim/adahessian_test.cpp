#include <cmath>

#include "halfstep/tests/support.h"

namespace test {
namespace {

using hs::optim::AdaHessian;
using hs::optim::AdaHessianOptions;

/// w after some steps from 1 on sum(c w^2) / 2, whose Hessian is diag(c).
Tensor descend(const Values& c, const hs::Shape& shape, const AdaHessianOptions& options, int steps, hs::Device device,
               bool channels_last = false) {
  const Tensor curvature = hs::tensor(c, shape, {.dtype = hs::float64, .device = device});
  Tensor w = hs::ones_like(curvature);
  if (channels_last) w = hs::detail::channels_last(w);
  AdaHessian optimizer({w.set_requires_grad()}, options);
  for (int i = 0; i < steps; ++i) {
    optimizer.backward(hs::sum(curvature * w * w) / 2);
    optimizer.step();
  }
  return w;
}

/// One step moves w = 1 by lr c / (D + eps).
double after_one_step(double c, double block_mean) { return 1 - 0.15 * c / (block_mean + 1e-4); }

}  // namespace

TEST_CASE("AdaHessian gives the values of its authors' code", "[device]") {
  FOR_EACH_DEVICE();
  const auto check_three = [&](const AdaHessianOptions& options, const Values& expected) {
    for (int steps = 1; steps <= 3; ++steps) {
      check_close(descend({4}, {1}, options, steps, device), {expected[steps - 1]}, 1e-7);
    }
  };
  check_three({}, {0.8500037, 0.7118490, 0.5852736});
  check_three({.hessian_power = 0.5}, {0.7000150, 0.4473937, 0.2384661});
  check_three({.weight_decay = 0.1}, {0.8350037, 0.6855081, 0.5508553});
  check_three({.probes = 3}, {0.8500037, 0.7118490, 0.5852736});
  check_three({.update_every = 2}, {0.8500037, 0.7118490, 0.5852736});
  check_close(descend({2, 6}, {1, 1, 1, 2}, {}, 1, device), {0.9250019, 0.7750056}, 1e-7);
  check_close(descend({2, 6}, {1, 2}, {}, 1, device), {0.8500075, 0.8500025}, 1e-7);
  check_close(descend({2, -6}, {1, 1, 1, 2}, {}, 1, device), {0.9250019, 1.2249944}, 1e-7);
}

TEST_CASE("H6: AdaHessian's blocks fit tensors of 0 to 5 dimensions in either layout", "[device]") {
  FOR_EACH_DEVICE();
  const auto check = [&](const hs::Shape& shape, const Values& means, bool channels_last = false) {
    Values c;
    Values expected;
    for (const double mean : means) expected.push_back(after_one_step(c.emplace_back(c.size() + 1), mean));
    check_close(descend(c, shape, {.block_size = 4}, 1, device, channels_last), expected, 1e-12);
  };
  check({}, {1});
  check({0, 3}, {});
  check({3}, {1, 2, 3});
  check({2, 3}, {2.5, 2.5, 2.5, 2.5, 5.5, 5.5});
  check({1, 2}, {1.5, 1.5});
  for (const bool channels_last : {false, true}) {
    check({2, 2, 2}, {1.5, 1.5, 3.5, 3.5, 5.5, 5.5, 7.5, 7.5}, channels_last);
    check({2, 3, 1, 2}, {1.5, 1.5, 3.5, 3.5, 5.5, 5.5, 7.5, 7.5, 9.5, 9.5, 11.5, 11.5}, channels_last);
    check({1, 2, 2, 1, 2}, {2.5, 2.5, 2.5, 2.5, 6.5, 6.5, 6.5, 6.5}, channels_last);
  }
}

TEST_CASE("H6: frozen and unused parameters stay, and a constant gradient has no curvature", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor curved = parameter({1}, device);
  const Tensor straight = parameter({1}, device);
  const Tensor unused = parameter({1}, device);
  const Tensor frozen = hs::ones({1}, {.device = device});
  AdaHessian optimizer({curved, straight, unused, frozen}, {.weight_decay = 0.1});
  optimizer.backward(2 * frozen * curved * curved + 1e-4 * straight);
  CHECK(optimizer.step().applied());
  check_close(hs::cat({curved, straight, unused, frozen}), {0.8350037, 0.835, 1, 1});
  CHECK(optimizer.hessian_trace(curved) == 4);
  CHECK(optimizer.hessian_trace(straight) == 0);
  CHECK(optimizer.hessian_trace() == 4);
  optimizer.backward(1e-4 * straight);
  CHECK(optimizer.step().applied());
}

TEST_CASE("with update_every, v changes only on probed steps and is corrected by their count", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device, hs::float64);
  AdaHessian optimizer({w}, {.beta2 = 0.5, .update_every = 2, .max_grad_norm = 3.5});
  double expected = 1;
  double m = 0;
  double v = 0;
  int probed = 0;
  for (int t = 1; t <= 5; ++t) {
    optimizer.backward(hs::pow(w, 4));
    CHECK(optimizer.hessian_diagonal(w).defined() == (t % 2 == 1));
    optimizer.step();
    m = 0.9 * m + 0.1 * std::min(4 * std::pow(expected, 3), 3.5);
    if (t % 2 == 1) v = 0.5 * v + 0.5 * std::pow(12 * expected * expected, 2);
    probed += t % 2;
    expected -= 0.15 * m / (1 - std::pow(0.9, t)) / (std::sqrt(v / (1 - std::pow(0.5, probed))) + 1e-4);
    check_close(w, {expected}, 1e-12);
  }
}

TEST_CASE("H2: AdaHessian in FP16 backs off until a step is right", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({0x1p-6}, device);
  AdaHessian optimizer({w});
  const hs::amp::Autocast autocast(hs::float16);
  for (int attempt = 0; attempt < 10 && optimizer.steps() == 0; ++attempt) {
    optimizer.backward(2 * hs::matmul(w, w));
    optimizer.step();
    for (const auto& [name, state] : optimizer.state_dict()) CHECK(hs::all_finite(state));
  }
  check_close(w, {0.0132813}, 1e-7);
  CHECK(optimizer.probe_scaler().loss_scale() == 1);
}

TEST_CASE("a probe that overflows lowers only its own scale, and reaches neither weights nor state", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({0x1p-10}, device);
  AdaHessian optimizer({w}, {}, hs::amp::GradScaler({.init_scale = 0x1p-4}));
  const hs::amp::Autocast autocast(hs::float16);
  const auto attempt = [&] {
    optimizer.backward(hs::sum(hs::matmul(w, w)) * 0x1p17);
    return optimizer.step().applied();
  };
  for (const double probe_scale : {0.5, 0.25}) {
    CHECK_FALSE(attempt());
    CHECK(optimizer.probe_scaler().loss_scale() == probe_scale);
    CHECK(w.item() == 0x1p-10);
    for (const auto& [name, state] : optimizer.state_dict()) {
      if (name.find(".state.") != std::string::npos) CHECK(hs::sum(state != 0).item() == 0);
    }
  }
  CHECK(attempt());
  CHECK(optimizer.scaler().loss_scale() == 0x1p-4);
  CHECK(optimizer.hessian_trace() == 0x1p18);
}

TEST_CASE("H7: a huge loss scale does not make the product underflow", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = hs::randn({8, 6}, {.device = device}) / 4;
  const auto diagonal = [&](hs::DType dtype) {
    const Tensor w = parameter({0.1, -0.2, 0.3, 0.1, 0.2, -0.1}, device);
    AdaHessian optimizer({w}, {}, hs::amp::GradScaler({.init_scale = 0x1p24}));
    const hs::amp::Autocast autocast(dtype);
    optimizer.backward(hs::mean(hs::pow(hs::matmul(x, w), 2)) / 100);
    return optimizer.hessian_diagonal(w);
  };
  CHECK(relative_error({diagonal(hs::float16)}, {diagonal(hs::float32)}) < 0.02);
}

TEST_CASE("H3: memory does not grow over 200 steps, and a dropped forward pass frees everything", "[device]") {
  FOR_EACH_DEVICE();
  const SmallNet net(device);
  AdaHessian optimizer(net.parameters(), {.lr = 0.01});
  const hs::amp::Autocast autocast(hs::float16);
  std::int64_t after_two = 0;
  for (int step = 1; step <= 200; ++step) {
    optimizer.backward(net.loss());
    optimizer.step();
    if (step == 2) after_two = hs::memory_stats(device).live_bytes;
  }
  CHECK(hs::memory_stats(device).live_bytes == after_two);
  (void)net.loss();
  CHECK(hs::memory_stats(device).live_bytes == after_two);
  const Tensor loss = net.loss();
  optimizer.backward(loss);
  optimizer.step();
  CHECK(hs::memory_stats(device).live_bytes == after_two + 4);
}

TEST_CASE("the mean of many probes converges to the Hessian's diagonal, at loss scales far apart") {
  hs::manual_seed(0);
  const Tensor x = hs::randn({16, 3});
  const Tensor labels = hs::randint(2, {16});
  const Tensor start = hs::randn({20}) / 2;
  const auto loss_at = [&](const Tensor& w) {
    const Tensor hidden = hs::tanh(hs::linear(hs::cast(x, w.dtype()), hs::reshape(hs::slice(w, 0, 0, 12), {4, 3})));
    return hs::cross_entropy(hs::linear(hidden, hs::reshape(hs::slice(w, 0, 12), {2, 4})), labels);
  };
  // Second differences of the loss, in FP64.
  Values exact;
  for (int i = 0; i < 20; ++i) {
    const Tensor step = hs::cast(hs::arange(20) == i, hs::float64) * 1e-4;
    exact.push_back((loss_at(start + step) - 2 * loss_at(start + 0 * step) + loss_at(start - step)).item() / 1e-8);
  }
  const double scale = GENERATE(1.0, 0x1p8, 0x1p16);
  const auto error_with = [&](std::int64_t probes) {
    const Tensor w = hs::clone(start).set_requires_grad();
    AdaHessian optimizer({w}, {.probes = probes}, hs::amp::GradScaler({.init_scale = scale}));
    const hs::amp::Autocast autocast(hs::float16);
    optimizer.backward(loss_at(w));
    return relative_error({optimizer.hessian_diagonal(w)}, {hs::tensor(exact, {20})});
  };
  // The error falls as 1 / sqrt(probes), so by 16 here.
  const double few = error_with(8);
  const double many = error_with(2048);
  CHECK(many < 0.05);
  CHECK(many < few / 8);
}

TEST_CASE("AdaHessian shares a backward pass with other optimizers, and draws no random numbers", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor a = parameter({1}, device);
  const Tensor b = parameter({1}, device);
  const Tensor c = parameter({1}, device);
  hs::optim::SGD first({a}, {.lr = 0.1});
  AdaHessian second({b});
  AdaHessian third({c});
  const hs::RngState before = hs::rng_state();
  hs::optim::backward(2 * a * b * b * c * c, {first, second, third});
  for (hs::optim::Optimizer* optimizer : std::vector<hs::optim::Optimizer*>{&first, &second, &third}) optimizer->step();
  check_close(hs::cat({a, b, c}), {0.8, 0.8500037, 0.8500037});
  CHECK(hs::rng_state() == before);
}

TEST_CASE("AdaHessian refuses gradients from another backward pass") {
  const Tensor w = parameter({1});
  AdaHessian optimizer({w});
  if (GENERATE(false, true)) optimizer.backward(w * w);
  hs::backward(w * w);
  check_error([&] { optimizer.step(); }, {"AdaHessian", "another backward", "optimizer.backward(loss)"});
  CHECK(w.item() == 1);
  w.zero_grad();
  optimizer.backward(2 * w * w);
  optimizer.step();
  check_close(w, {0.8500037});
}

}  // namespace test
