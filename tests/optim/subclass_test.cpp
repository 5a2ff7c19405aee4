// Optimizers that are written outside the library, and the built-in ones beside their twins.
#include "../../examples/muon.h"
#include "../../examples/sophia_h.h"
#include "halfstep/optim/optimizer_core.h"
#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("each built-in update's kernel matches its twin in plain ops", "[device]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("sgd", "nesterov", "adamw", "adahessian", "blocks");
  INFO(name);
  const auto after = [&](bool is_fused) {
    hs::manual_seed(0);
    SmallNet net(device);
    net.to(hs::float64);
    net.images = hs::cast(net.images, hs::float64);
    auto optimizer = make_optimizer(name, net.parameters());
    if (name == "nesterov") {
      optimizer = std::make_unique<hs::optim::SGD>(
          net.parameters(), hs::optim::SGDOptions{.lr = 0.1, .momentum = 0.8, .nesterov = true, .max_grad_norm = 0.5});
    } else if (name == "blocks") {
      optimizer = std::make_unique<hs::optim::AdaHessian>(
          net.parameters(),
          hs::optim::AdaHessianOptions{.weight_decay = 0.1, .hessian_power = 0.5, .block_size = 5, .update_every = 2});
    }
    optimizer->core().is_fused = is_fused;
    for (int step = 0; step < 4; ++step) {
      optimizer->backward(net.loss());
      optimizer->step();
    }
    return net.parameters();
  };
  CHECK(relative_error(after(true), after(false)) < 1e-12);
}

// tests/peer/muon.py prints these, from torch.optim.Muon with its Newton-Schulz steps in FP32.
TEST_CASE("Muon takes PyTorch's steps", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor places = hs::reshape(hs::arange(6, {hs::float32, device}), {3, 2});
  const Tensor w = hs::sin(places).set_requires_grad();
  Muon optimizer({w}, {.lr = 0.1});
  for (int step = 0; step < 3; ++step) {
    optimizer.backward(hs::sum(hs::pow(w - hs::cos(places), 2)));
    optimizer.step();
  }
  check_close(w, {0.19885, 0.740076, 0.650483, -0.052205, -0.740243, -0.696626}, 1e-5);
}

TEST_CASE("a user's curvature is the whole batch's in FP16, for a loss of any size", "[device]") {
  FOR_EACH_DEVICE();
  const double size = GENERATE(1e-6, 1e4);
  const Tensor x = hs::randn({8, 3}, {.device = device});
  const auto curvature = [&](hs::DType dtype, std::int64_t parts) {
    const Tensor w = parameter({0.1, -0.2, 0.3}, device);
    SophiaH optimizer({w}, {.beta2 = 0});
    const hs::amp::Autocast autocast(dtype);
    for (const Tensor& rows : hs::split(x, 8 / parts)) {
      optimizer.backward(size * hs::mean(hs::pow(hs::matmul(rows, w), 4)), {.weight = 1 / static_cast<double>(parts)});
    }
    CHECK(optimizer.step().applied());
    return optimizer.state_dict().at("SophiaH.0.state.curvature");
  };
  CHECK(relative_error({curvature(hs::float16, 2)}, {curvature(hs::float32, 1)}) < 0x1p-9);
}

TEST_CASE("a capturable update writes nothing in a step that is skipped", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = hs::ones({2, 2}, {.device = device, .requires_grad = true});
  Muon optimizer({w});
  optimizer.backward(hs::sum(hs::sqrt(w - 1)));
  CHECK_FALSE(optimizer.step().applied());
  check_close(w, {1, 1, 1, 1}, 0);
  check_close(optimizer.state_dict().at("Muon.0.state.momentum"), {0, 0, 0, 0}, 0);
}

TEST_CASE("a user's optimizer is captured, with micro-batches whose weights change", "[device][graph]") {
  FOR_EACH_DEVICE();
  const bool is_muon = GENERATE(false, true);
  const auto after = [&](bool uses_graph) {
    hs::manual_seed(0);
    SmallNet net(device);
    std::unique_ptr<hs::optim::Optimizer> optimizer;
    if (is_muon) optimizer = std::make_unique<Muon>(net.parameters("[ch]*.weight"));
    if (!is_muon) optimizer = std::make_unique<SophiaH>(net.parameters(), SophiaOptions{.update_every = 2});
    optimizer->set_schedule(hs::optim::linear_schedule(20));
    const auto amp = hs::amp::initialize(net, {}, {.scaler = hs::amp::GradScalerOptions{.init_scale = 64}});
    const auto loss_of = [&](const std::vector<Tensor>& batch) { return hs::cross_entropy(net(batch[0]), batch[1]); };
    hs::optim::StepGraph graph(*optimizer, amp, loss_of, {.on_eager = [](const std::string& why) { FAIL(why); }});
    for (int step = 0; step < 8; ++step) {
      const std::vector<double> weights = {0.1 * step, step == 5 && is_muon ? 1e5 : 0.3};
      const auto batch_of = [&](std::size_t i) {
        const auto first = static_cast<std::int64_t>(6 * i);
        return std::vector{hs::narrow(net.images, 0, first, 6), hs::narrow(net.labels, 0, first, 6)};
      };
      if (uses_graph) graph.step(weights, batch_of);
      if (!uses_graph) optimizer->step(amp, weights, [&](std::size_t i) { return loss_of(batch_of(i)); });
    }
    graph.finish();
    CHECK(optimizer->steps() == (is_muon ? 7 : 8));
    CHECK(graph.replays() == (uses_graph && device.is_cuda() ? (is_muon ? 7 : 6) : 0));
    return net.state_dict();
  };
  check_identical(after(true), after(false));
}

}  // namespace test
