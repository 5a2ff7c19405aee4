#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("each op runs in the precision of its rule", "[device]") {
  FOR_EACH_DEVICE();
  const hs::DType low = GENERATE(hs::float16, hs::bfloat16);
  const hs::amp::Autocast autocast(low);
  const Tensor wide = hs::ones({2, 2, 2, 2}, {.device = device});
  const Tensor narrow = hs::cast(wide, low);
  for (const Tensor& y :
       {hs::matmul(wide, narrow), hs::linear(wide, hs::ones({3, 2}, {.device = device})), hs::conv2d(wide, wide),
        hs::scaled_dot_product_attention(wide, wide, wide), narrow * narrow + 1, hs::cat({narrow, narrow}),
        hs::relu(narrow), hs::max_pool2d(narrow, 2), hs::dropout(narrow), hs::flatten(narrow),
        hs::batch_norm(narrow, {.weight = hs::ones({2}, {.device = device})})}) {
    CHECK(y.dtype() == low);
  }
  for (const Tensor& y :
       {hs::exp(narrow), hs::log(narrow), hs::pow(narrow, 2), hs::rsqrt(narrow), hs::softmax(narrow, 1),
        hs::sum(narrow), hs::mean(narrow), hs::var(narrow), hs::layer_norm(narrow, {2}), hs::mse_loss(narrow, narrow),
        hs::cross_entropy(narrow, hs::zeros({2, 2, 2}, {.dtype = hs::int64, .device = device})), narrow + wide,
        hs::cat({narrow, wide}), hs::where(wide > 0, narrow, wide), hs::relu(wide)}) {
    CHECK(y.dtype() == hs::float32);
  }
  const Tensor exact = hs::cast(wide, hs::float64);
  CHECK(hs::matmul(exact, exact).dtype() == hs::float64);
  CHECK(hs::sum(hs::arange(3)).dtype() == hs::int64);
  check_close(hs::exp(narrow * 12), Values(16, 162754.79), 0.1);
}

TEST_CASE("guards nest: islands, switching off, and inherited policies") {
  const SmallNet net({});
  const Tensor x = hs::ones({2, 2});
  const hs::amp::Autocast outer(hs::float16, {.policy = hs::amp::Policy().keep_fp32("he*")});
  {
    const hs::amp::Autocast island(hs::float32);
    CHECK(hs::matmul(hs::cast(x, hs::float16), x).dtype() == hs::float32);
  }
  {
    const hs::amp::Autocast off(hs::float16, {.enabled = false});
    CHECK(hs::matmul(x, x).dtype() == hs::float32);
    const hs::amp::Autocast inner(hs::bfloat16);
    CHECK(net.conv(net.images).dtype() == hs::bfloat16);
    CHECK(net(net.images).dtype() == hs::float32);
  }
  CHECK_THROWS(hs::matmul(x, hs::ones({3})));
  CHECK(hs::matmul(x, x).dtype() == hs::float16);
  check_error([] { const hs::amp::Autocast wrong(hs::int64); }, {"Autocast", "int64"});
}

TEST_CASE("A1: a weight that changes inside a region is seen at once", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = hs::ones({1, 1, 1, 1}, {.device = device, .requires_grad = true});
  const Tensor x = hs::ones_like(w);
  const hs::amp::Autocast autocast(GENERATE(hs::float16, hs::float32));
  std::optional<hs::NoGrad> no_grad;
  if (GENERATE(false, true)) no_grad.emplace();
  const Tensor before = hs::conv2d(x.set_requires_grad(), w);
  hs::assign(w, w / 2);
  CHECK(before.item() == 1);
  CHECK(hs::conv2d(x, w).item() == 0.5);
}

TEST_CASE("borrowed memory is never cached") {
  float value = 1;
  const Tensor w = hs::from_blob(&value, {1, 1, 1, 1}, {.requires_grad = true});
  const hs::amp::Autocast autocast(GENERATE(hs::float16, hs::float32));
  const hs::NoGrad no_grad;
  CHECK(hs::conv2d(hs::ones_like(w), w).item() == 1);
  value = 0.5;
  CHECK(hs::conv2d(hs::ones_like(w), w).item() == 0.5);
}

TEST_CASE("A2: a forward pass under NoGrad does not cut off the next one", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({2}, device);
  const hs::amp::Autocast autocast(hs::bfloat16);
  const std::int64_t before = hs::memory_stats(device).live_bytes;
  {
    const hs::NoGrad no_grad;
    hs::matmul(w, w);
    CHECK(hs::memory_stats(device).live_bytes == before + 2);
  }
  CHECK(hs::memory_stats(device).live_bytes == before);
  hs::backward(hs::matmul(w, w));
  CHECK(w.grad().item() == 4);
}

TEST_CASE("A3: the gradients of a weight that is used many times sum in FP32", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device, GENERATE(hs::float32, hs::bfloat16));
  const hs::amp::Autocast autocast(hs::bfloat16);
  Tensor total = hs::zeros({}, {.device = device});
  for (int i = 0; i < 300; ++i) total += hs::matmul(hs::ones({1}, {.device = device}), w);
  hs::backward(total);
  CHECK(w.grad().item() == 300);
  CHECK(w.grad().dtype() == hs::float32);
}

TEST_CASE("A4: BF16 nests in FP16 on one weight", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1 + 0x1p-10}, device);
  const Tensor x = hs::ones({1}, {.device = device});
  const hs::amp::Autocast outer(hs::float16);
  const Tensor a = hs::matmul(x, w);
  const hs::amp::Autocast inner(hs::bfloat16);
  const Tensor b = hs::matmul(x, w);
  CHECK(a.item() == 1 + 0x1p-10);
  CHECK(b.item() == 1);
  hs::amp::GradScaler({.init_scale = 8}).backward(a + b);
  CHECK(w.grad().item() == 2);
}

TEST_CASE("A5: batch norm ignores a batch whose statistics are not finite", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::BatchNorm2d norm(2);
  norm.to(device);
  norm(hs::tensor({1, 5, inf, 7}, {2, 2, 1, 1}, {.device = device}));
  norm(hs::tensor({1, 1, 3, 3}, {2, 2, 1, 1}, {.device = device}));
  check_close(norm.running_mean, {0.2, 0.2});
  check_close(norm.running_var, {1.1, 1.1});
  CHECK(norm.num_batches_tracked.item() == 1);
}

}  // namespace test
