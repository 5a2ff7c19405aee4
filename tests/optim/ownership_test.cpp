// What a step owns: its scaler, its gradients, its weights' precision and its saved state.
#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("a step under amp uses the scaler that was loaded or given", "[device]") {
  FOR_EACH_DEVICE();
  SmallNet net(device);
  const hs::amp::GradScaler given({.init_scale = 32});
  const hs::StateDict saved = make_optimizer("adamw", net.parameters(), given)->state_dict();
  const std::string way = GENERATE("loaded first", "loaded last", "given");
  INFO(way);
  const auto optimizer =
      make_optimizer("adamw", net.parameters(), way == "given" ? std::optional(given) : std::nullopt);
  if (way == "loaded first") optimizer->load_state_dict(saved);
  const auto amp = GENERATE(false, true) ? hs::amp::initialize(net) : hs::amp::initialize(net, *optimizer, "O1");
  if (way == "loaded last") optimizer->load_state_dict(saved);
  CHECK(optimizer->step(amp, [&] { return net.loss(); }).loss_scale() == 32);
  CHECK(amp.scaler().loss_scale() == 32);
}

TEST_CASE("two scalers for one optimizer are an error") {
  SmallNet net({});
  const auto optimizer = make_optimizer("sgd", net.parameters(), hs::amp::GradScaler({.init_scale = 32}));
  check_error(
      [&] { hs::amp::initialize(net, *optimizer, "O1", {.scaler = hs::amp::GradScalerOptions{.init_scale = 4}}); },
      {"SGD", "ignored", "optimizer.set_scaler(amp.scaler())"});
}

TEST_CASE("a step that is tried again after a micro-batch threw counts each once", "[device]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("sgd", "adahessian");
  const bool has_earlier_pass = GENERATE(false, true);
  const auto after = [&](bool fails_first) {
    hs::manual_seed(0);
    SmallNet net(device);
    const auto optimizer = make_optimizer(name, net.parameters());
    const auto amp = hs::amp::initialize(net, {}, {.dtype = hs::bfloat16});
    if (has_earlier_pass) optimizer->backward(net.loss());
    const auto step = [&](bool fails) {
      optimizer->step(amp, {0.5, 0.5}, [&](std::size_t i) {
        if (fails && i == 1) throw hs::Error("out of memory");
        return net.loss();
      });
    };
    if (fails_first) check_error([&] { step(true); }, {"out of memory"});
    step(false);
    return net.state_dict();
  };
  check_identical(after(true), after(false));
}

TEST_CASE("16-bit weights take small steps as FP32 weights do, and resume exactly", "[device]") {
  FOR_EACH_DEVICE();
  const hs::DType dtype = GENERATE(hs::float16, hs::bfloat16);
  const Tensor start = hs::cast(hs::randn({64}, {.device = device}), dtype);
  const Tensor slope = hs::sign(hs::randn({64}, {.device = device}));
  const int steps = device.is_cpu() ? 500 : 50;
  const auto after = [&](hs::DType stored, bool resumes) {
    Tensor w = hs::clone(hs::cast(start, stored)).set_requires_grad();
    const hs::optim::AdamWOptions options{.lr = 5e-3 / steps};
    const hs::amp::GradScaler none({.enabled = false});
    hs::optim::AdamW optimizer({w}, options, none);
    for (int step = 0; step < steps; ++step) {
      optimizer.backward(hs::sum(w * slope));
      optimizer.step();
      if (!resumes || step % 10 != 0) continue;
      const hs::StateDict state = optimizer.state_dict();
      optimizer = hs::optim::AdamW({w}, options, none);
      optimizer.load_state_dict(state);
    }
    return hs::cast(hs::detach(w), dtype);
  };
  const Tensor expected = after(hs::float32, false);
  CHECK(hs::mean(expected != start).item() > 0.7);
  check_close(after(dtype, false), expected, 0);
  check_close(after(dtype, true), expected, 0);
}

TEST_CASE("a master weight gives way to a write, and a state without one loads", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device, hs::bfloat16);
  hs::optim::SGD optimizer({w}, {.lr = 0x1p-12});
  const auto step = [&] {
    optimizer.backward(hs::sum(w));
    optimizer.step();
    return optimizer.state_dict().at("SGD.0.master").item();
  };
  CHECK(step() == 1 - 0x1p-12);
  hs::assign(w, hs::full({}, 3, {.device = device}));
  CHECK(step() == 3 - 0x1p-12);
  hs::StateDict old = optimizer.state_dict();
  for (const char* key : {"SGD.0.master", "SGD.0.squared_norm", "scaler.op_scale", "scaler.lift_limit"}) {
    CHECK(old.erase(key) == 1);
  }
  optimizer.load_state_dict(old);
  CHECK(step() == 3 - 0x1p-12);
}

TEST_CASE("AdaHessian's defaults train a network that has almost no curvature") {
  hs::manual_seed(GENERATE(0, 1, 2));
  hs::nn::Sequential net;
  net.emplace<hs::nn::Linear>(8, 32);
  net.append(hs::relu);
  net.emplace<hs::nn::Linear>(32, 1);
  const Tensor x = hs::randn({256, 8});
  const Tensor y = hs::sum(hs::abs(x), 1, {.keepdim = true}) / 4;
  hs::optim::AdaHessian optimizer(net.parameters());
  Values losses;
  for (int step = 0; step < 200; ++step) {
    const Tensor loss = hs::l1_loss(net(x), y);
    losses.push_back(loss.item());
    optimizer.backward(loss);
    optimizer.step();
  }
  CHECK(std::ranges::max(losses) < 4 * losses.front());
  CHECK(losses.back() < losses.front() / 10);
}

TEST_CASE("a weight with no curvature takes a bounded step", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1, 1}, device);
  hs::optim::AdaHessian optimizer({w});
  optimizer.backward(hs::sum(w * hs::tensor({5, -5}, {2}, {.device = device})));
  optimizer.step();
  check_close(w, {0.7, 1.3});
}

TEST_CASE("a weight goes on learning after a gradient whose square overflows", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1}, device);
  hs::optim::AdamW optimizer({w}, {.lr = 0.1, .weight_decay = 0});
  for (const double gradient : {1.0, 1e22, 1.0}) {
    optimizer.backward(gradient * w);
    CHECK(optimizer.step().applied() == (gradient == 1));
    optimizer.load_state_dict(optimizer.state_dict());
  }
  check_close(w, {0.8});

  // As the first release could save it.
  hs::StateDict spoiled = optimizer.state_dict();
  spoiled["AdamW.0.state.mean"] = hs::full({1}, 1e21);
  spoiled["AdamW.0.state.mean_square"] = hs::full({1}, inf);
  optimizer.load_state_dict(spoiled);
  optimizer.backward(1 * w);
  optimizer.step();
  check_close(w, {0.7361}, 1e-4);
}

TEST_CASE("a loop that is set up as in Apex, but has no autocast, is an error") {
  SmallNet net({});
  hs::optim::SGD optimizer(net.parameters());
  const auto amp = hs::amp::initialize(net, optimizer, GENERATE("O1", "O2"));
  check_error([&] { optimizer.backward(net.loss()); }, {"SGD", "FP32", "const auto autocast = amp.autocast();"});
  const auto autocast = amp.autocast();
  CHECK_NOTHROW(optimizer.backward(net.loss()));
}

TEST_CASE("an optimizer's state is refused for the same parameters in another order") {
  const Tensor a = parameter({1, 2});
  const Tensor b = parameter({3, 4});
  const hs::StateDict state = hs::optim::AdamW({a, b}).state_dict();
  const std::vector<std::string> message = {"load_state_dict", "parameter 0 was parameter 1", "same order"};
  check_error([&] { hs::optim::AdamW({b, a}).load_state_dict(state); }, message);

  // If the weights are loaded second, it shows at the first step.
  const Tensor fresh_a = parameter({0, 0});
  const Tensor fresh_b = parameter({0, 0});
  hs::optim::AdamW optimizer({fresh_b, fresh_a});
  optimizer.load_state_dict(state);
  hs::assign({fresh_a, fresh_b}, {a, b});
  optimizer.backward(hs::sum(fresh_a * fresh_b));
  check_error([&] { optimizer.step(); }, message);
}

}  // namespace test
