// What the op table cannot say: edge cases with known answers, and errors.
#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("N3: if every label is ignored, the loss and its gradients are zero", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor logits = hs::randn({2, 3}, {.device = device, .requires_grad = true});
  const Tensor loss = hs::cross_entropy(logits, hs::full({2}, -100, {.dtype = hs::int64, .device = device}));
  hs::backward(loss);
  CHECK(loss.item() == 0);
  check_close(logits.grad(), Values(6, 0), 0);
}

TEST_CASE("a masked logit leaves cross entropy finite", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor logits = parameter({0, -inf, 0}, device);
  const Tensor loss = hs::cross_entropy(logits, hs::zeros({}, {.dtype = hs::int64, .device = device}));
  hs::backward(loss);
  check_close(loss, {0.69314718});
  check_close(logits.grad(), {-0.5, 0, 0.5});
}

TEST_CASE("exp, log, their kin and tanh match FP64 at the ends of FP32's range", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = parameter(
      {-inf, -1e30, -200, -100, -89, -87, 0, 1e-44, 1e-40, 87.5, 88.5, 88.7, 89, 1e30, 3e38, inf, std::nan("")},
      device);
  const auto in_fp64 = [&](double (*function)(double)) {
    Values values = x.to_vector<double>();
    for (double& value : values) value = static_cast<float>(function(value));
    return values;
  };
  const double least_step = std::numeric_limits<float>::denorm_min();
  check_close(hs::exp(x), in_fp64(std::exp), least_step, 1e-6);
  check_close(hs::log(x), in_fp64(std::log), least_step, 1e-6);
  check_close(hs::expm1(x), in_fp64(std::expm1), least_step, 1e-6);
  check_close(hs::log1p(x), in_fp64(std::log1p), least_step, 1e-6);
  check_close(hs::sin(x), in_fp64(std::sin), least_step, 1e-6);
  check_close(hs::cos(x), in_fp64(std::cos), least_step, 1e-6);
  check_close(hs::tanh(x), in_fp64(std::tanh), least_step, 1e-6);
}

TEST_CASE("N8: batch norm keeps a small variance beside a large mean", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::BatchNorm2d norm(1);
  norm.to(device);
  check_close(norm(hs::tensor({10000, 10001}, {2, 1, 1, 1}, {.device = device})), {-0.99998, 0.99998});
  check_close(norm.running_var, {0.95});
}

TEST_CASE("N2: a query that may see no key gives zeros, and zero gradients", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = hs::randn({2, 4}, {.device = device, .requires_grad = true});
  const Tensor mask = hs::tensor({1, 1, 0, 0}, {2, 2}, {.dtype = hs::boolean, .device = device});
  const Tensor blind = hs::select(hs::scaled_dot_product_attention(x, x, x, {.attn_mask = mask}), 0, 1);
  check_close(blind, Values(4, 0), 0);
  check_close(hs::grad(hs::sum(blind), {x})[0], Values(8, 0), 0);
}

TEST_CASE("ties and kinks get PyTorch's gradients", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = parameter({0, 2, 2, -1}, device);
  const auto gradient = [&](const Tensor& y) { return hs::grad(hs::sum(y), {x})[0]; };
  check_close(gradient(hs::relu(x)), {0, 1, 1, 0}, 0);
  check_close(gradient(hs::abs(x)), {0, 1, 1, -1}, 0);
  check_close(gradient(hs::amax(x)), {0, 0.5, 0.5, 0}, 0);
  check_close(gradient(hs::maximum(x, 0)), {0.5, 1, 1, 0}, 0);
  check_close(gradient(hs::clamp(x, 0, 1)), {1, 0, 0, 0}, 0);
  check_close(gradient(hs::max_pool2d(hs::reshape(x, {1, 1, 2, 2}), 2)), {0, 1, 0, 0}, 0);
}

TEST_CASE("wrong shapes and dtypes are named, with their values") {
  const Tensor x = hs::ones({2, 3});
  const Tensor image = hs::ones({1, 3, 4, 4});
  check_error([&] { hs::matmul(x, x); }, {"matmul: inner sizes must agree, got (2, 3) and (2, 3)"});
  check_error([&] { hs::matmul(x, hs::ones({3}, {.dtype = hs::float16})); },
              {"matmul", "float32 and float16", "Autocast"});
  check_error([&] { x + hs::ones({2}); }, {"add", "(2, 3) and (2)"});
  check_error([&] { x + Tensor(); }, {"add", "undefined"});
  check_error([&] { hs::reshape(x, {4, -1}); }, {"reshape", "(2, 3)", "(4, -1)"});
  check_error([&] { hs::reshape(x, {-1, -1}); }, {"reshape"});
  check_error([&] { hs::permute(x, {0, 0}); }, {"permute", "(0, 0)"});
  check_error([&] { hs::expand(x, {4, 3}); }, {"expand", "(4, 3)"});
  check_error([&] { hs::narrow(x, 1, 2, 2); }, {"narrow", "(2, 3)"});
  check_error([&] { hs::cat({x, hs::ones({2, 2})}); }, {"cat", "(2, 3) and (2, 2)"});
  check_error([&] { hs::sum(x, 2); }, {"sum", "no dimension 2"});
  check_error([&] { hs::amax(hs::ones({0})); }, {"amax", "nothing"});
  check_error([&] { hs::where(x, x, x); }, {"where", "boolean"});
  check_error([&] { hs::linear(x, hs::ones({5, 4})); }, {"linear", "(2, 3) and (5, 4)"});
  check_error([&] { hs::conv2d(image, hs::ones({2, 4, 3, 3})); }, {"conv2d", "4 channels", "(1, 3, 4, 4)"});
  check_error([&] { hs::conv2d(image, hs::ones({2, 3, 5, 5})); }, {"conv2d", "5 pixels"});
  check_error([&] { hs::conv2d(image, hs::ones({2, 3, 1, 1}), {.stride = 0}); }, {"conv2d", "stride"});
  check_error([&] { hs::max_pool2d(image, 2, {.padding = 2}); }, {"max_pool2d", "padding"});
  check_error([&] { hs::batch_norm(image, {.weight = hs::ones({4})}); }, {"batch_norm", "3 channels", "(4)"});
  check_error([&] { hs::batch_norm(hs::ones({1, 3})); }, {"batch_norm", "more than one value"});
  check_error([&] { hs::cross_entropy(x, hs::ones({2})); }, {"cross_entropy", "int64", "float32"});
  check_error([&] { hs::cross_entropy(x, hs::arange(3)); }, {"cross_entropy", "(2, 3)", "got (3)"});
  check_error([&] { hs::mse_loss(hs::ones({2, 1}), hs::ones({2})); }, {"mse_loss", "(2, 1) and (2)"});
  check_error([&] { hs::tensor({1, 2}, {3}); }, {"tensor", "holds 3 values, got 2"});
  check_error([&] { hs::zeros({-1}); }, {"negative"});
  check_error([&] { x.item(); }, {"item", "(2, 3)"});
}

TEST_CASE("a label or an index out of range is named, and the device stays usable", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = hs::ones({2, 3}, {.device = device});
  const auto positions = [&](double second) {
    return hs::tensor({0, second}, {2}, {.dtype = hs::int64, .device = device});
  };
  check_error([&] { hs::cross_entropy(x, positions(3)).item(); },
              {"cross_entropy: label 3 is outside 0 to 2", "ignore_index"});
  check_error([&] { hs::cross_entropy(x, positions(-1)).item(); }, {"label -1"});
  check_error([&] { hs::embedding(positions(2), x).to_vector(); }, {"index 2 is outside 0 to 1"});
  check_close(hs::cross_entropy(x, positions(2)), {1.0986123});
}

TEST_CASE("tensors on two devices are refused, and gradients cross between them", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1, 2});
  const Tensor x = hs::full({2}, 3, {.device = device});
  if (!device.is_cpu()) {
    check_error([&] { w + x; }, {"add", "cpu and cuda:0", "hs::to"});
    check_error([&] { hs::matmul(x, w); }, {"matmul", "cuda:0 and cpu"});
    check_error([&] { hs::assign(w, x); }, {"assign", "cpu", "cuda:0"});
  }
  hs::amp::GradScaler().backward(hs::sum(hs::to(w, device) * x));
  CHECK(w.grad().device().is_cpu());
  check_close(w.grad(), {3, 3}, 0);
}

TEST_CASE("assign reads all values before it writes any", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor a = parameter({1, 2}, device);
  const Tensor b = parameter({3, 4}, device);
  CHECK(hs::assign({a, b}, {b, a}));
  check_close(hs::cat({a, b}), {3, 4, 1, 2}, 0);
  const Tensor half = parameter({1}, device, hs::float16);
  CHECK_FALSE(hs::assign(half, hs::full({1}, 1e6, {.device = device})));
  check_error([&] { hs::assign(a, hs::ones({3}, {.device = device})); }, {"assign", "(3)", "(2)"});
  Tensor handle = a;
  check_error([&] { handle -= 1; }, {"hs::assign"});
}

}  // namespace test
