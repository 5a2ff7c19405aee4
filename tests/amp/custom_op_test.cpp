#include "halfstep/tests/support.h"

namespace test {
namespace {

using Inputs = std::vector<Tensor>;

hs::OpDefinition cube_times(const std::string& name, hs::amp::Rule rule = hs::amp::Rule::as_given) {
  return {name, rule, [](const Inputs& x) { return x[0] * x[0] * x[0] * x[1]; },
          [](const Inputs& x, const Tensor& y, const Tensor& dy) {
            return Inputs{3 * dy * x[0] * x[0] * x[1], dy * y / x[1]};
          }};
}

Inputs fp64_inputs(hs::Device device = {}) {
  return {parameter({1, -2}, device, hs::float64), parameter({0.5, 3}, device, hs::float64)};
}

}  // namespace

TEST_CASE("a user's op has derivatives of every order, and follows its rule at every level", "[device]") {
  FOR_EACH_DEVICE();
  const hs::CustomOp low(cube_times("low_cube", hs::amp::Rule::low));
  const hs::CustomOp wide(cube_times("wide_cube", hs::amp::Rule::fp32));
  CHECK(hs::gradcheck(low, fp64_inputs(device), {.order = 3}));
  const Tensor x = parameter({2}, device);
  for (const char* level : {"O1", "O2", "O3"}) {
    const hs::amp::Autocast autocast(hs::float16, {.policy = hs::amp::Policy::opt_level(level)});
    CHECK(low(x, x).dtype() == hs::float16);
    CHECK(wide(low(x, x), x).dtype() == hs::float32);
    check_close(hs::amp::GradScaler({.init_scale = 8}).grad(hs::checkpoint(low, x, x), {x})[0], {32});
  }
}

TEST_CASE("an overflow in a user's op is mended under its name", "[device]") {
  FOR_EACH_DEVICE();
  const hs::CustomOp low(cube_times("low_cube", hs::amp::Rule::low));
  hs::nn::Sequential model;
  hs::nn::init::constant(model.emplace<hs::nn::Linear>(1, 1, hs::nn::LinearOptions{false}).weight, 20);
  model.append([&](const Tensor& x) { return low(x, x); });
  model.to(device);
  const auto amp = hs::amp::initialize(model);
  check_close(amp.run([&] { return model(hs::ones({1, 1}, {.device = device})); }), {160000});
  REQUIRE(amp.promotions().size() == 1);
  CHECK(amp.promotions()[0].kept == ":low_cube");
}

TEST_CASE("gradcheck refuses a derivative that a loss scale would change", "[ops]") {
  const std::vector<std::function<Tensor(const Tensor&)>> bends = {
      [](const Tensor& dy) { return hs::clamp(dy, -100, 100); }, [](const Tensor& dy) { return dy + 1; }, hs::relu};
  for (const auto& bend : bends) {
    const hs::CustomOp bent(
        {.name = "bent",
         .forward = [](const Inputs& x) { return x[0]; },
         .derivative = [&](const Inputs&, const Tensor&, const Tensor& dy) { return Inputs{bend(dy)}; }});
    check_error([&] { hs::gradcheck(bent, {fp64_inputs()[0]}); }, {"not linear in its cotangent"});
  }
}

TEST_CASE("in FP16 a derivative that the loss scale would change is an error", "[device]") {
  FOR_EACH_DEVICE();
  const hs::CustomOp clipped(
      {.name = "clipped",
       .forward = [](const Inputs& x) { return x[0]; },
       .derivative = [](const Inputs&, const Tensor&, const Tensor& dy) { return Inputs{hs::clamp(dy, -2, 2)}; }});
  const Tensor w = parameter({1}, device);
  check_close(hs::grad(hs::sum(3 * clipped(w)), {w})[0], {2}, 0);
  const hs::amp::Autocast autocast(hs::float16);
  check_error([&] { hs::amp::GradScaler({.init_scale = 64}).grad(hs::matmul(clipped(w), w), {w}); },
              {"clipped", "not linear in dy", "clip_grad_norm"});
}

TEST_CASE("a user's op may read its arguments through any pointer, and not write them", "[ops]") {
  using Action = std::function<void(const Tensor&)>;
  const Action nothing = [](const Tensor&) {};
  const auto differentiate = [](const Action& forward, const Action& backward) {
    const hs::CustomOp op(
        {.name = "touching",
         .forward = [&](const Inputs& x) { return forward(x[0]), 2 * x[0]; },
         .derivative = [&](const Inputs&, const Tensor&, const Tensor& dy) { return backward(dy), Inputs{2 * dy}; }});
    const Tensor w = parameter({3});
    return hs::grad(hs::sum(w * w * op(w)), {w})[0];
  };
  const Action reads = [](const Tensor& t) { CHECK(*hs::data_ptr<float>(t) > 0); };
  check_close(differentiate(reads, reads), {54}, 0);
  for (const Action& writes : {Action([](const Tensor& t) { *hs::data_ptr<float>(t) = 0; }),
                               Action([](const Tensor& t) { hs::assign(t, t + 1); })}) {
    check_error([&] { differentiate(writes, nothing); }, {"touching", "wrote into an argument", "hs::clone"});
    check_error([&] { differentiate(nothing, writes); }, {"touching", "wrote into an argument"});
  }
}

TEST_CASE("mistakes in a user's op are named", "[ops]") {
  check_error([] { hs::CustomOp(cube_times("relu"))(fp64_inputs()); }, {"'relu' is a built-in op"});
  hs::OpDefinition op = cube_times("faulty");
  const auto differentiate = [&](bool twice) {
    const Inputs x = fp64_inputs();
    return hs::grad(hs::sum(hs::CustomOp(op)(x)), x, {.create_graph = twice, .allow_unused = true});
  };
  op.derivative = nullptr;
  check_error([&] { differentiate(false); }, {"faulty: it has no .derivative"});
  op.derivative = [](const Inputs&, const Tensor&, const Tensor& dy) { return Inputs{dy}; };
  check_error([&] { differentiate(false); }, {"each of 2 inputs, got 1"});
  op.derivative = [](const Inputs&, const Tensor&, const Tensor& dy) { return Inputs{dy, hs::sum(dy)}; };
  check_error([&] { differentiate(false); }, {"input 1 must have shape (2)"});
  op.derivative = [](const Inputs& x, const Tensor&, const Tensor& dy) {
    return Inputs{dy * *hs::data_ptr<double>(x[1]), Tensor()};
  };
  check_close(differentiate(false)[0], {0.5, 0.5});
  check_error([&] { differentiate(true); }, {"data_ptr", "on the tape"});
  op.rule = hs::amp::Rule::low;
  check_error([&] { differentiate(false); }, {"another .rule"});
}

TEST_CASE("an exception in a user's op or module leaves autocast, the tape and the optimizer usable", "[device]") {
  FOR_EACH_DEVICE();
  const std::string optimizer_name = GENERATE("sgd", "adahessian");
  const auto train = [&](const std::vector<std::string>& faults) {
    std::string failing;
    const auto unless_failing = [&](const char* place, const Tensor& x) {
      if (failing == place) throw std::logic_error(place);
      return x;
    };
    const hs::CustomOp op({.name = "fragile",
                           .forward = [&](const Inputs& x) { return unless_failing("forward", x[0]); },
                           .derivative = [&](const Inputs&, const Tensor&,
                                             const Tensor& dy) { return Inputs{unless_failing("derivative", dy)}; }});
    hs::manual_seed(0);
    hs::nn::Sequential model;
    model.emplace<hs::nn::Linear>(2, 3);
    model.append([&](const Tensor& x) { return hs::tanh(op(unless_failing("module", x))); });
    model.emplace<hs::nn::Linear>(3, 1);
    model.to(device);
    const auto optimizer = make_optimizer(optimizer_name, model.parameters(), hs::amp::GradScaler({.init_scale = 64}));
    const Tensor x = hs::randn({4, 2}, {.device = device});
    const hs::amp::Autocast autocast(hs::float16);
    for (const std::string& fault : faults) {
      failing = fault;
      CHECK_THROWS_AS(optimizer->backward(hs::mean(hs::checkpoint(model, x))), std::logic_error);
    }
    failing.clear();
    CHECK(model(x).dtype() == hs::float16);
    optimizer->backward(hs::mean(model(x)));
    CHECK(optimizer->step().applied());
    return model.state_dict();
  };
  check_identical(train({"module", "forward", "derivative"}), train({}));
}

}  // namespace test
