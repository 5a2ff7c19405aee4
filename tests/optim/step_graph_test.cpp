#include <set>

#include "halfstep/tests/optim/graph_cases.h"

namespace test {

TEST_CASE("replayed steps give the eager steps' bits, through dropout, a schedule, a skip and a change of scale",
          "[device][graph]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) SKIP("the CPU has no graphs");
  const std::string model = GENERATE("t5", "resnet18");
  const std::string optimizer = GENERATE("sgd", "adamw", "adahessian");
  INFO(model << " with " << optimizer);
  const auto after = [&](bool capture) {
    GraphCase run(model, optimizer, device, 1,
                  {.capture = capture, .on_eager = [](const std::string& reason) { FAIL(reason); }});
    std::vector<bool> applied;
    std::set<double> scales;
    const auto note = [&](const std::optional<hs::optim::StepResult>& result) {
      if (!result) return;
      applied.push_back(result->applied());
      scales.insert(result->loss_scale());
    };
    for (int step = 0; step < 5; ++step) note(run.graph.step(run.batch(step == 2 ? 1e6 : 1)));
    note(run.graph.finish());
    CHECK(applied == std::vector{true, true, false, true, true});
    CHECK(scales.size() > 1);
    CHECK(run.graph.replays() == (capture ? 4 : 0));
    hs::StateDict state = run.model->state_dict();
    state["next random number"] = hs::rand({});
    return state;
  };
  check_identical(after(true), after(false));
}

TEST_CASE("a step graph follows new shapes, new weights and promotions", "[device][graph]") {
  FOR_EACH_DEVICE();
  const auto after = [&](bool uses_graph) {
    hs::manual_seed(0);
    SmallNet net(device);
    const hs::StateDict start = net.state_dict();
    hs::optim::AdaHessian optimizer(net.parameters(), {.lr = 0.01, .probes = 2, .update_every = 2});
    const auto amp = hs::amp::initialize(net, {}, {.scaler = hs::amp::GradScalerOptions{.init_scale = 8}});
    const auto loss_of = [&](const std::vector<Tensor>& batch) { return hs::cross_entropy(net(batch[0]), batch[1]); };
    hs::optim::StepGraph graph(optimizer, amp, loss_of);
    for (int step = 0; step < 22; ++step) {
      if (step == 10) {
        graph.finish();
        net.load_state_dict(start);
      }
      const std::int64_t size = step % 3 == 2 ? 4 : 6;
      const std::vector<Tensor> batch = {hs::randn({size, 2, 6, 6}) * (step == 16 ? 1e5 : 1), hs::randint(3, {size})};
      if (uses_graph) graph.step(batch);
      if (!uses_graph) {
        optimizer.step(amp, [&] { return loss_of({hs::to(batch[0], device), hs::to(batch[1], device)}); });
      }
    }
    graph.finish();
    CHECK(amp.promotions().size() == 1);
    CHECK(optimizer.steps() == 22);
    CHECK((graph.replays() > 8) == (uses_graph && device.is_cuda()));
    return net.state_dict();
  };
  check_identical(after(true), after(false));
}

TEST_CASE("a step that cannot be captured runs eagerly, and says why once", "[device][graph]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) SKIP("the CPU has no graphs");
  const std::string reason = GENERATE("reads a value", "copies from the host", "keeps a tensor", "a number",
                                      "a tensor from", "masked_select's result");
  const auto after = [&](bool capture) {
    hs::manual_seed(0);
    SmallNet net(device);
    const auto optimizer = make_optimizer("adamw", net.parameters());
    std::string told;
    Tensor kept;
    int step = 0;
    const std::vector<Tensor> terms = {hs::ones({}, {.device = device}), hs::zeros({}, {.device = device})};
    const auto loss_of = [&](const std::vector<Tensor>& /*batch*/) -> Tensor {
      const Tensor loss = hs::mean(hs::dropout(hs::stack({net.loss(), net.loss()}, 0), 0.3));
      if (reason == "keeps a tensor") kept = hs::detach(loss);
      if (reason == "masked_select's result") return hs::sum(hs::masked_select(loss, loss > 0));
      if (reason == "a number") return loss / (step + 1);
      if (reason == "a tensor from") return loss * terms[step % 2];
      if (reason == "reads a value" && loss.item() < 0) return -loss;
      return reason == "copies from the host" ? loss * hs::tensor({1}, {}, {.device = device}) : loss;
    };
    hs::optim::StepGraph graph(*optimizer, hs::amp::initialize(net, {}, {.dtype = hs::bfloat16}), loss_of,
                               {.capture = capture, .on_eager = [&](const std::string& why) { told += why + '\n'; }});
    for (; step < 4; ++step) graph.step({});
    graph.finish();
    CHECK(graph.replays() == 0);
    CHECK(std::ranges::count(told, '\n') == (capture ? 1 : 0));
    if (!told.empty()) check_contains(told, {reason});
    return net.state_dict();
  };
  check_identical(after(true), after(false));
}

TEST_CASE("a step graph notices eval, and a number from outside that changes later", "[device][graph]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) SKIP("the CPU has no graphs");
  const Tensor w = parameter({0}, device);
  hs::optim::SGD optimizer({w}, {.lr = 1});
  hs::nn::Dropout drops_all(1);
  double weight = 1;
  hs::optim::StepGraph graph(optimizer, hs::amp::initialize(drops_all, {}, {.dtype = hs::bfloat16}),
                             [&](const std::vector<Tensor>& /*batch*/) { return weight * hs::sum(drops_all(w)); });
  const auto take = [&](int steps) {
    for (int step = 0; step < steps; ++step) graph.step({});
    graph.finish();
  };
  take(3);
  drops_all.eval();
  take(300);
  check_close(w, {-300});
  CHECK(graph.replays() == 2 + 298);
  weight = 2;
  check_error([&] { take(256); }, {"StepGraph", "has changed", "hs::full({}, number)"});
}

}  // namespace test
