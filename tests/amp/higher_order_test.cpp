// Derivatives of derivatives in FP16, with no scale chosen by hand.
#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("a gradient penalty's gradient in FP16 is FP32's, whatever its weight", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::Sequential critic;
  critic.emplace<hs::nn::Linear>(4, 16);
  critic.append(hs::tanh);
  critic.emplace<hs::nn::Linear>(16, 1, hs::nn::LinearOptions{.bias = false});
  critic.to(device);
  const Tensor x = hs::randn({4096, 4}, {.device = device, .requires_grad = true});
  const double weight = GENERATE(1e-6, 0.01, 100.0);
  const auto gradients = [&](hs::DType dtype) {
    hs::optim::SGD optimizer(critic.parameters(), {.lr = 0});
    const hs::amp::Autocast autocast(dtype);
    const Tensor slope = optimizer.scaler().grad(hs::sum(critic(x)), {x}, {.create_graph = true})[0];
    optimizer.backward(weight * hs::mean(hs::pow(hs::sqrt(hs::sum(slope * slope, 1)) - 1, 2)));
    std::vector<Tensor> all;
    for (const Tensor& w : critic.parameters()) all.push_back(w.grad());
    CHECK(optimizer.step().applied());
    return all;
  };
  CHECK(relative_error(gradients(hs::float16), gradients(hs::float32)) < 0x1p-9);
}

TEST_CASE("FP16 derivatives of any order are right at any size of loss, under any scale", "[device]") {
  FOR_EACH_DEVICE();
  const double size = GENERATE(0x1p-40, 1.0, 0x1p30);
  const hs::amp::GradScaler scaler({.init_scale = GENERATE(1.0, 0x1p24)});
  const Tensor w = parameter({2}, device);
  const hs::amp::Autocast autocast(hs::float16);
  const Tensor square = hs::reshape(hs::matmul(w, w), {1});
  Tensor derivative = size * hs::sum(hs::matmul(square, square));
  for (const double expected : {32, 48, 48, 24}) {
    derivative = scaler.grad(derivative, {w}, {.create_graph = true})[0];
    CHECK(derivative.item() == size * expected);
  }
}

TEST_CASE("a tiny loss has its FP16 gradient at the first step", "[device]") {
  FOR_EACH_DEVICE();
  const SmallNet net(device);
  const auto gradients = [&](double size) {
    const hs::amp::Autocast autocast(hs::float16);
    std::vector<Tensor> all = hs::amp::GradScaler({.init_scale = 1024}).grad(size * net.loss(), net.parameters());
    for (Tensor& gradient : all) gradient = gradient / size;
    return all;
  };
  CHECK(relative_error(gradients(0x1p-40), gradients(1)) < 0x1p-11);
}

TEST_CASE("AdaHessian in FP16 goes on when the gradient vanishes and the curvature does not") {
  hs::manual_seed(0);
  const Tensor x = hs::randn({256, 4});
  const Tensor w = (GENERATE(1e-6, 1.0) * hs::randn({4})).set_requires_grad();
  hs::optim::AdaHessian optimizer({w}, {.beta1 = 0.5});
  const hs::amp::Autocast autocast(hs::float16);
  for (int step = 0; step < 300; ++step) {
    optimizer.backward(hs::mean(hs::pow(hs::matmul(x, w), 2)));
    optimizer.step();
  }
  CHECK(optimizer.steps() >= 295);
  CHECK(hs::norm(w).item() < 1e-6);
  check_close(optimizer.hessian_trace(), 8, 2);
}

TEST_CASE("with a tiny eps, AdaHessian in FP16 keeps a tiny curvature beside a large one", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor a = parameter({1}, device);
  const Tensor b = parameter({1}, device);
  hs::optim::AdaHessian optimizer({a, b}, {.eps = 1e-14});
  const hs::amp::Autocast autocast(hs::float16);
  optimizer.backward(hs::sum(hs::matmul(a, a)) + 0x1p-34 * hs::sum(hs::matmul(b, b)));
  CHECK(optimizer.hessian_diagonal(a).item() == 2);
  CHECK(optimizer.hessian_diagonal(b).item() == 0x1p-33);
}

}  // namespace test
