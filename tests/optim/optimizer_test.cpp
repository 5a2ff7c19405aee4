#include <cmath>

#include "halfstep/tests/support.h"

namespace test {
namespace {

void train(const SmallNet& net, hs::optim::Optimizer& optimizer, int steps, hs::DType dtype = hs::float16) {
  for (int i = 0; i < steps; ++i) {
    const hs::amp::Autocast autocast(dtype);
    optimizer.backward(net.loss());
    optimizer.step();
  }
}

/// Moves each weight against its gradient's running sum.
class Summing : public hs::optim::Optimizer {
 public:
  explicit Summing(const std::vector<Tensor>& parameters)
      : Optimizer(parameters, {.name = "Summing", .lr = 0.5, .max_grad_norm = 2}) {}

 private:
  void update(const std::vector<hs::optim::Update>& updates) override {
    for (const hs::optim::Update& u : updates) {
      const Tensor total = u.state("total");
      hs::assign(total, total + u.gradient);
      hs::assign(u.parameter, u.parameter - u.lr * total);
    }
  }
};

}  // namespace

TEST_CASE("SGD and AdamW follow their formulas, in groups, over many tensors", "[device]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("plain", "momentum", "nesterov", "adamw");
  const hs::DType dtype = GENERATE(hs::float32, hs::float64);
  std::vector<Tensor> many;
  many.reserve(170);
  for (int i = 0; i < 170; ++i) {
    many.push_back(hs::ones({i == 1 ? 40001 : i % 4}, {.dtype = dtype, .device = device, .requires_grad = true}));
  }
  const double momentum = name == "plain" ? 0 : 0.9;
  const double dampening = name == "momentum" ? 0.25 : 0;
  std::unique_ptr<hs::optim::Optimizer> optimizer;
  if (name == "adamw") {
    optimizer =
        std::make_unique<hs::optim::AdamW>(std::vector{many[0]}, hs::optim::AdamWOptions{0.2, 0.8, 0.9, 1e-3, 0});
  } else {
    optimizer = std::make_unique<hs::optim::SGD>(
        std::vector{many[0]}, hs::optim::SGDOptions{0.2, momentum, dampening, 0, name == "nesterov"});
  }
  optimizer->add_group({many.begin() + 1, many.end()}, {.lr_factor = 0.5, .weight_decay = 0.1});

  double w = 1;
  double m = 0;
  double v = 0;
  for (int t = 1; t <= 3; ++t) {
    optimizer->backward(hs::sum(hs::pow(hs::cat(many), 2)));
    optimizer->step();
    if (name == "adamw") {
      m = 0.8 * m + 0.2 * 2 * w;
      v = 0.9 * v + 0.1 * 4 * w * w;
      w -= 0.1 * (m / (1 - std::pow(0.8, t)) / (std::sqrt(v / (1 - std::pow(0.9, t))) + 1e-3) + 0.1 * w);
    } else {
      const double g = 2.1 * w;
      m = t == 1 ? g : momentum * m + (1 - dampening) * g;
      w -= 0.1 * (name == "nesterov" ? g + momentum * m : m);
    }
  }
  const Tensor all = hs::cat(many);
  check_close(all, Values(all.numel(), w), dtype == hs::float32 ? 1e-6 : 1e-14);
  CHECK_FALSE(many[1].grad().defined());
}

TEST_CASE("every optimizer learns in every precision with the same loop", "[device]") {
  FOR_EACH_DEVICE();
  const SmallNet net(device);
  const auto optimizer = make_optimizer(GENERATE("sgd", "adamw", "adahessian"), net.parameters());
  const double start = net.loss().item();
  train(net, *optimizer, 25, GENERATE(hs::float32, hs::float16, hs::bfloat16));
  CHECK(net.loss().item() < start / 5);
}

TEST_CASE("S12: saving and loading in the middle changes no bit", "[device]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("sgd", "adamw", "adahessian");
  const TemporaryFolder folder;
  const auto make = [&](const SmallNet& net) {
    auto optimizer =
        make_optimizer(name, net.parameters(), hs::amp::GradScaler({.init_scale = 0x1p19, .growth_interval = 3}));
    optimizer->set_schedule(hs::optim::cosine_schedule(20, 3));
    return optimizer;
  };
  const SmallNet straight(device);
  const auto optimizer = make(straight);
  train(straight, *optimizer, 10);
  hs::save(folder / "model", straight.state_dict());
  hs::save(folder / "optimizer", optimizer->state_dict());
  train(straight, *optimizer, 10);

  hs::manual_seed(99);
  SmallNet resumed(device);
  resumed.images = straight.images;
  resumed.labels = straight.labels;
  const auto again = make(resumed);
  resumed.load_state_dict(hs::load(folder / "model"));
  again->load_state_dict(hs::load(folder / "optimizer"));
  train(resumed, *again, 10);
  check_identical(resumed.state_dict(), straight.state_dict());
  check_identical(again->state_dict(), optimizer->state_dict());
}

TEST_CASE("a state for other parameters or another optimizer is refused whole") {
  const SmallNet net({});
  hs::optim::AdamW optimizer(net.parameters());
  train(net, optimizer, 2, hs::float32);
  const hs::StateDict before = optimizer.state_dict();
  std::vector<Tensor> others = net.parameters();
  check_error([&] { optimizer.load_state_dict(hs::optim::SGD(others).state_dict()); },
              {"AdamW.0.shape", "another optimizer"});
  others.push_back(parameter({1}));
  check_error([&] { optimizer.load_state_dict(hs::optim::AdamW(others).state_dict()); }, {"more than", "5 parameters"});
  others.erase(others.end() - 2);
  check_error([&] { optimizer.load_state_dict(hs::optim::AdamW(others).state_dict()); }, {"parameter 4", "(3)", "(1)"});
  check_identical(optimizer.state_dict(), before);
}

TEST_CASE("weighted micro-batches make the step of their whole batch", "[device]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("sgd", "adamw", "adahessian");
  const Tensor x = hs::randn({7, 3}, {.device = device});
  const auto after = [&](const std::vector<std::int64_t>& borders) {
    const Tensor w = parameter({0.1, 0.2, 0.3}, device);
    const auto optimizer = make_optimizer(name, {w});
    for (int step = 0; step < 3; ++step) {
      for (std::size_t i = 1; i < borders.size(); ++i) {
        const Tensor part = hs::slice(x, 0, borders[i - 1], borders[i]);
        optimizer->backward(hs::mean(hs::exp(hs::matmul(part, w))), {.weight = static_cast<double>(part.size(0)) / 7});
      }
      optimizer->step();
    }
    return hs::detach(w);
  };
  check_close(after({0, 2, 6, 7}), after({0, 7}));
}

TEST_CASE("an optimizer follows its model to another device and dtype", "[device]") {
  FOR_EACH_DEVICE();
  const auto after = [](hs::Device target, hs::DType dtype) {
    hs::manual_seed(0);
    SmallNet net({});
    const auto optimizer = make_optimizer("adamw", net.parameters());
    train(net, *optimizer, 2, hs::float32);
    optimizer->backward(net.loss());
    net.to(target, dtype);
    net.images = hs::cast(hs::to(net.images, target), dtype);
    net.labels = hs::to(net.labels, target);
    optimizer->step();
    train(net, *optimizer, 2, hs::float32);
    return net.parameters();
  };
  CHECK(relative_error(after(device, hs::float64), after({}, hs::float32)) < 1e-5);
}

TEST_CASE("running out of memory at any point of a step leaves it unapplied, and possible again", "[device]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("adamw", "adahessian");
  const std::vector<Tensor> w = {hs::ones({4096}, {.device = device, .requires_grad = true}),
                                 hs::ones({4096}, {.device = device, .requires_grad = true})};
  const auto optimizer = make_optimizer(name, w);
  optimizer->backward(hs::sum(w[0] * w[0] + w[1] * w[1]));
  int failures = 0;
  for (std::int64_t room = 1; optimizer->steps() == 0; room += 8192) {
    hs::empty_cache(device);
    hs::set_memory_limit(device, hs::memory_stats(device).reserved_bytes + room);
    try {
      optimizer->step();
    } catch (const hs::Error& error) {
      check_contains(error.what(), {"out of memory"});
      ++failures;
    }
    hs::set_memory_limit(device, 0);
    check_close(hs::cat(w), Values(8192, optimizer->steps() == 0 ? 1 : (name == "adamw" ? 0.9798 : 0.8500075)));
  }
  CHECK(failures >= 3);
}

TEST_CASE("a user's optimizer inherits scaling, skipping, clipping and saved state", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({4}, device);
  Summing first({w});
  const hs::amp::Autocast autocast(hs::float16);
  while (first.steps() == 0) {
    CHECK(w.item() == 4);
    first.backward(hs::matmul(w, w));
    first.step();
  }
  CHECK(w.item() == 3);
  CHECK(first.scaler().loss_scale() == 8192);
  Summing second({w});
  second.load_state_dict(first.state_dict());
  second.backward(hs::matmul(w, w));
  CHECK(second.step().grad_norm() == 6);
  check_close(w, {1});
}

TEST_CASE("schedules warm up and then decay") {
  const auto factors = [](const hs::optim::Schedule& schedule) {
    Values values;
    for (int step = 0; step < 8; ++step) values.push_back(schedule(step));
    return hs::tensor(values, {8});
  };
  check_close(factors(hs::optim::constant_schedule(4)), {0.25, 0.5, 0.75, 1, 1, 1, 1, 1});
  check_close(factors(hs::optim::linear_schedule(6, 2)), {0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0});
  check_close(factors(hs::optim::cosine_schedule(3)), {1, 0.75, 0.25, 0, 0, 0, 0, 0});
  check_close(factors(hs::optim::step_schedule(3, 0.5)), {1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25});
}

TEST_CASE("optimizers refuse bad parameters and options by name") {
  using namespace hs::optim;
  const Tensor w = parameter({1});
  check_error([&] { SGD({w}, {.lr = -1}); }, {"SGD: .lr", "-1"});
  check_error([&] { SGD({w}, {.nesterov = true}); }, {".nesterov", ".momentum"});
  check_error([&] { AdamW({w}, {.beta2 = 1}); }, {"AdamW: .beta2", "below 1"});
  check_error([&] { AdamW({w}, {.weight_decay = nan}); }, {".weight_decay", "nan"});
  check_error([&] { AdaHessian({w}, {.hessian_power = 2}); }, {"AdaHessian: .hessian_power", "from 0 to 1"});
  check_error([&] { AdaHessian({w}, {.block_size = 0}); }, {".block_size"});
  check_error([&] { AdaHessian({w}, {.probes = 0}); }, {".probes"});
  check_error([&] { AdaHessian({w}, {.update_every = -1}); }, {".update_every"});
  check_error([&] { SGD({w, w}); }, {"parameter 1", "twice"});
  check_error([&] { SGD({w * 2}); }, {"parameter 0", "set_requires_grad"});
  check_error([&] { const SGD none(std::vector<Tensor>{}); }, {"no parameters"});
}

}  // namespace test
