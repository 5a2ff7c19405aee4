// Loss scaling and skipping inside the optimizers.
#include "halfstep/tests/support.h"

namespace test {
namespace {

using hs::amp::GradScaler;
using hs::optim::AdamW;
using hs::optim::SGD;

/// A finite loss whose gradient is infinite.
Tensor steep(const Tensor& w) { return hs::sum(hs::sqrt(w - hs::detach(w))); }

bool step_on(hs::optim::Optimizer& optimizer, const Tensor& loss) {
  optimizer.backward(loss);
  return optimizer.step().applied();
}

}  // namespace

TEST_CASE("S1: the scale, the step count and the schedule follow clean and overflowed passes", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device);
  SGD optimizer({w}, {.lr = 0.1}, GradScaler({.init_scale = 8, .growth_interval = 2}));
  std::vector<std::int64_t> asked;
  optimizer.set_schedule([&](std::int64_t step) {
    asked.push_back(step);
    return 1.0;
  });
  Values scales;
  for (const bool ok : {true, true, false, true, false, true, true}) {
    CHECK(step_on(optimizer, ok ? hs::sum(w) : steep(w)) == ok);
    scales.push_back(optimizer.scaler().loss_scale());
  }
  CHECK(scales == Values{8, 16, 8, 8, 4, 4, 8});
  check_close(w, {0.5});
  CHECK(optimizer.steps() == 5);
  CHECK(asked == std::vector<std::int64_t>{0, 1, 2, 2, 3, 3, 4});
}

TEST_CASE("S2: endless overflow stops at the scale's floor, with the likely cause", "[device]") {
  FOR_EACH_DEVICE();
  const bool in_forward = GENERATE(false, true);
  const Tensor w = parameter({1}, device);
  SGD optimizer({w}, {.lr = 0.1}, GradScaler());
  int steps = 0;
  check_error(
      [&] {
        for (steps = 1; steps <= 60; ++steps) step_on(optimizer, in_forward ? w + inf : steep(w));
      },
      {"SGD: 50 steps in a row", in_forward ? "The loss is not finite" : "hidden"});
  CHECK(steps == (device.is_cpu() ? 50 : 51));
  CHECK(optimizer.scaler().loss_scale() == (in_forward ? 65536 : 0x1p-10));
  CHECK(w.item() == 1);
}

TEST_CASE("S3: the scale stops at its cap", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device);
  SGD optimizer({w}, {}, GradScaler({.growth_interval = 1}));
  for (int i = 0; i < 12; ++i) CHECK(step_on(optimizer, w * 0));
  CHECK(optimizer.scaler().loss_scale() == 0x1p24);
}

TEST_CASE("S4: a gradient that overflows only when it is unscaled is skipped", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({0}, device);
  SGD optimizer({w}, {.lr = 0.1}, GradScaler({.init_scale = 0x1p-10}));
  CHECK_FALSE(step_on(optimizer, w * 1e20 * 1e20));
  CHECK(w.item() == 0);
}

TEST_CASE("S5: a skipped step does not use up SGD's first momentum", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device);
  SGD optimizer({w}, {.lr = 0.1, .momentum = 0.9, .dampening = 0.5}, GradScaler());
  step_on(optimizer, steep(w));
  step_on(optimizer, hs::sum(w));
  check_close(w, {0.9});
}

TEST_CASE("S6: micro-batches add up across a change of scale", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device);
  SGD optimizer({w}, {}, GradScaler());
  optimizer.backward(hs::sum(w));
  optimizer.scaler().load_state_dict(GradScaler({.init_scale = 4}).state_dict());
  optimizer.backward(hs::sum(w));
  CHECK(optimizer.scaler().loss_scale() == 4);
  CHECK(w.grad().item() == 2);
}

TEST_CASE("the scale halves once in a step, however many of its passes overflow", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device);
  SGD optimizer({w}, {}, GradScaler({.init_scale = 8}));
  for (const double expected : {4, 2}) {
    for (int i = 0; i < 3; ++i) optimizer.backward(steep(w));
    CHECK(optimizer.scaler().loss_scale() == expected);
    optimizer.zero_grad();
  }
}

TEST_CASE("S7: clipping sees true gradients", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor a = parameter({0}, device);
  const Tensor b = parameter({0}, device);
  SGD optimizer({a}, {.lr = 1, .max_grad_norm = 1}, GradScaler());
  optimizer.add_group({b});
  optimizer.backward(3 * a + 4 * b);
  CHECK(optimizer.step().grad_norm() == 5);
  check_close(hs::cat({a, b}), {-0.6, -0.8});

  optimizer.backward(3 * a + 4 * b);
  CHECK(hs::optim::clip_grad_norm({a, b}, 1).item() == 5);
  check_close(hs::cat({a.grad(), b.grad()}), {0.6, 0.8});
  optimizer.backward(steep(a));
  CHECK(hs::optim::clip_grad_norm({a, b}, 0.1).item() == inf);
  check_close(b.grad(), {0.8});
}

TEST_CASE("S8: FP16 weights have FP32 state", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1, 1}, device, hs::float16);
  AdamW optimizer({w}, {.lr = 1e-3, .weight_decay = 0}, GradScaler({.enabled = false}));
  step_on(optimizer, hs::sum(w * hs::tensor({0, 1e-3}, {2}, {.device = device})));
  check_close(w, {1, 0.9990234}, 1e-7);
  CHECK(optimizer.state_dict().at("AdamW.0.state.mean_square").dtype() == hs::float32);
}

TEST_CASE("S9: an infinite gradient is skipped in every precision, with no scaler", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device);
  const auto optimizer = make_optimizer(GENERATE("sgd", "adamw", "adahessian"), {w});
  const hs::amp::Autocast autocast(GENERATE(hs::bfloat16, hs::float32));
  CHECK_FALSE(step_on(*optimizer, steep(hs::matmul(w, w))));
  CHECK_FALSE(step_on(*optimizer, hs::matmul(w, w) + nan));
  CHECK(w.item() == 1);
  CHECK(optimizer->scaler().loss_scale() == 65536);
  CHECK(step_on(*optimizer, hs::matmul(w, w) * 1e10));
}

TEST_CASE("S10: of two optimizers on one loss, only the one that overflowed skips", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor a = parameter({1}, device);
  const Tensor b = parameter({1}, device);
  const GradScaler scaler({.init_scale = 8, .growth_interval = 2});
  SGD first({a}, {.lr = 0.1}, scaler);
  AdamW second({b}, {.lr = 0.1}, scaler);
  Values scales;
  for (const bool ok : {false, true, true}) {
    hs::optim::backward(a + (ok ? b : steep(b)), {first, second});
    CHECK(first.step().applied());
    CHECK(second.step().applied() == ok);
    scales.push_back(scaler.loss_scale());
  }
  CHECK(scales == Values{4, 4, 8});
  check_close(a, {0.7});
}

TEST_CASE("an optimizer's own scaler serves only graphs that hold FP16", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device);
  SGD optimizer({w}, {.lr = 0});
  for (const hs::DType dtype : {hs::float32, hs::bfloat16, hs::float16}) {
    const hs::amp::Autocast autocast(dtype);
    CHECK(step_on(optimizer, hs::matmul(w, w)) == (dtype != hs::float16));
    CHECK(optimizer.scaler().loss_scale() == (dtype == hs::float16 ? 32768 : 65536));
  }
}

TEST_CASE("S11: an optimizer with no gradients names the causes") {
  const Tensor w = parameter({1});
  const Tensor other = parameter({1});
  AdamW optimizer({w});
  const Tensor unrecorded = [&] {
    const hs::NoGrad no_grad;
    return w * 2;
  }();
  check_error([&] { optimizer.backward(unrecorded); }, {"AdamW: none of its 1 parameters", "NoGrad"});
  optimizer.backward(unrecorded + other);
  CHECK_FALSE(other.grad().defined());
  check_error([&] { optimizer.step(); }, {"AdamW: none of its 1 parameters has a gradient", "NoGrad", "another model"});
}

}  // namespace test
