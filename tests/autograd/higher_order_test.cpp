#include "halfstep/tests/support.h"

namespace test {
namespace {

/// The gradient of sum(y), still on the tape.
Tensor slope(const Tensor& y, const Tensor& x) {
  return hs::grad(hs::sum(y), {x}, {.create_graph = true, .allow_unused = true})[0];
}

/// A Hessian-vector product for the sum of `function`'s squares, in FP32.
Tensor curvature_of(const std::function<Tensor(const Tensor&)>& function, const Tensor& values, hs::DType dtype) {
  hs::manual_seed(1);
  const Tensor x = hs::clone(hs::cast(values, dtype)).set_requires_grad();
  const Tensor y = hs::cast(function(x), hs::float32);
  const Tensor weights = hs::to(hs::rand(y.shape()), y.device());
  const Tensor direction = hs::to(hs::sign(hs::rand(x.shape()) - 0.5), y.device());
  return hs::grad(hs::sum(slope(y * y * weights, x) * direction), {x})[0];
}

}  // namespace

TEST_CASE("H4: attention and a large batch norm have second derivatives in FP16", "[device]") {
  FOR_EACH_DEVICE();
  const auto check = [&](const std::function<Tensor(const Tensor&)>& function, const hs::Shape& shape) {
    const Tensor x = hs::to(hs::randn(shape, {.dtype = hs::float16}), device);
    const Tensor low = curvature_of(function, x, hs::float16);
    CHECK(hs::all_finite(low));
    CHECK(relative_error({low}, {curvature_of(function, x, hs::float32)}) < 0x1p-9);
  };
  check([](const Tensor& x) { return hs::scaled_dot_product_attention(x, x, x); }, {2, 2, 16, 8});
  check([](const Tensor& x) { return hs::batch_norm(x); }, {32, 2, 64, 64});
}

TEST_CASE("H5: layer norm's statistics are functions of its input at every order", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor t = parameter({0.7}, device, hs::float64);
  Tensor y = hs::select(hs::layer_norm(hs::cat({t, hs::zeros_like(t)}), {2}, {.eps = 0.25}), 0, 0);
  for (const double expected : {0.549820, -0.774914, 0.713248}) {
    y = slope(y, t);
    check_close(y, {expected});
  }
}

TEST_CASE("H8: powers have finite derivatives at zero", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({0, -3}, device);
  for (const hs::Operand& two : {hs::Operand(2), hs::Operand(hs::full({}, 2, {.device = device}))}) {
    Tensor y = hs::pow(w, two);
    for (const Values& expected : {Values{0, -6}, {2, 2}, {0, 0}, {0, 0}}) {
      y = slope(y, w);
      check_close(y, expected);
    }
  }
}

TEST_CASE("a gradient through ReLU still depends on what came before it, with a derivative of zero") {
  const Tensor x = parameter({1, -1});
  const Tensor bias = parameter({0.5});
  check_close(hs::grad(hs::sum(slope(hs::relu(x + bias), x)), {bias})[0], {0}, 0);
}

TEST_CASE("graphs of gradients hold no cycle", "[device]") {
  FOR_EACH_DEVICE();
  const SmallNet net(device);
  const std::int64_t before = hs::memory_stats(device).live_bytes;
  (void)slope(slope(hs::exp(net.loss()), net.conv.weight), net.norm.weight);
  CHECK(hs::memory_stats(device).live_bytes == before);
}

}  // namespace test
