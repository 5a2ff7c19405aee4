#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("ResNet18's trace shows its precisions, and its bytes are the allocator's", "[resnet]") {
  hs::manual_seed(0);
  const bool recompute = GENERATE(false, true);
  const hs::nn::ResNet18 model({.classes = 10, .small_stem = false, .recompute = recompute});
  const Tensor images = hs::randn({2, 3, 40, 40});
  const Tensor labels = hs::randint(10, {2});
  const auto loss_of = [&] { return hs::cross_entropy(model(images), labels); };
  const hs::amp::Autocast autocast(hs::float16);
  const hs::amp::Trace trace = hs::amp::trace(loss_of);
  CHECK(model.state_dict().at("bn1.num_batches_tracked").item() == 0);
  CHECK_FALSE(model.parameters()[0].grad().defined());

  int convolutions = 0;
  for (const hs::amp::TracedOp& op : trace.ops) {
    INFO(op.module);
    if (op.op == "conv2d") {
      ++convolutions;
      CHECK((op.rule == hs::amp::Rule::low && op.output == hs::float16 && op.inputs == std::vector(2, hs::float16)));
      CHECK(op.parameter_gradient.largest > 0);
    }
    if (op.module.ends_with("downsample.1") && !recompute) {
      CHECK(op.kept == std::vector{hs::float16, hs::float32, hs::float32, hs::float32});
    }
  }
  CHECK(convolutions == 20);
  CHECK((trace.ops.back().op == "cross_entropy" && trace.ops.back().output == hs::float32));
  check_contains(trace.table(), {"layer2.*.conv2", "conv2d x2", "fp16 fp32"});

  const std::int64_t before = hs::memory_stats().live_bytes;
  const Tensor loss = loss_of();
  CHECK(trace.kept_bytes() == hs::memory_stats().live_bytes - before - 4);
  CHECK(trace.allocated_bytes == trace.kept_bytes());
  CHECK(trace.ops.back().largest == loss.item());
}

TEST_CASE("a run whose gradients underflow stalls without scaling, and the trace shows why", "[device]") {
  FOR_EACH_DEVICE();
  const bool scaled = GENERATE(false, true);
  hs::nn::Linear model(hs::zeros({1, 4}, {.device = device}));
  const Tensor x = hs::ones({4, 4}, {.device = device});
  // Each prediction's gradient is 2^-27 at first.
  const auto loss_of = [&] { return hs::mse_loss(model(x), hs::ones({4, 1}, {.device = device})) * 0x1p-26; };
  const auto amp = hs::amp::initialize(model, {}, {.scaler = hs::amp::GradScalerOptions{.enabled = scaled}});
  const hs::amp::TracedOp layer = amp.trace(loss_of).ops[0];
  CHECK(layer.gradient.underflow == (scaled ? 0 : 1));
  CHECK(layer.gradient.largest == (scaled ? 0x1p-11 : 0x1p-27));

  hs::optim::SGD optimizer(model.parameters(), {.lr = 0x1p22});
  for (int step = 0; step < 10; ++step) optimizer.step(amp, loss_of);
  check_close(hs::sum(model.weight), {scaled ? 1.0 : 0.0}, 0.002);

  const hs::amp::Autocast autocast(hs::float16);
  hs::assign(model.weight, hs::zeros_like(model.weight));
  const hs::amp::TracedOp too_high = hs::amp::trace(loss_of, {.loss_scale = 0x1p42}).ops[0];
  CHECK(too_high.gradient.overflow == 0);
  CHECK(too_high.parameter_gradient.overflow == 1);
}

}  // namespace test
