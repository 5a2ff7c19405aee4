// A write reaches what it names and leaves the tape true, or it is an error.
#include <dlpack/dlpack.h>

#include <array>
#include <optional>
#include <type_traits>

#include "halfstep/tests/support.h"

namespace test {
namespace {

template <class T>
concept HasCompoundAssignment = requires { std::declval<T>() += 1; } || requires { std::declval<T>() -= 1; } ||
                                requires { std::declval<T>() *= 1; } || requires { std::declval<T>() /= 1; };

// Assigning to what a function returned would only point a temporary handle elsewhere.
static_assert(!std::is_assignable_v<decltype(hs::select(Tensor(), 0, 0)), Tensor>);
static_assert(!std::is_assignable_v<decltype(Tensor().grad()), const Tensor&>);
static_assert(!std::is_assignable_v<decltype(hs::detach(Tensor())), Tensor&>);
static_assert(!std::is_assignable_v<decltype((hs::max(Tensor(), 0).values)), Tensor>);
static_assert(!HasCompoundAssignment<Tensor> && HasCompoundAssignment<Tensor&>);
static_assert(std::is_nothrow_move_assignable_v<Tensor> && std::is_nothrow_move_constructible_v<Tensor>);
static_assert(std::sortable<std::vector<Tensor>::iterator, std::less<>, decltype(&Tensor::numel)>);
static_assert(std::copyable<hs::StateDict> && std::copyable<std::optional<Tensor>> && std::copyable<hs::Chosen>);

using UpdateRule = std::function<void(const hs::optim::Update&)>;

class ByRule : public hs::optim::Optimizer {
 public:
  ByRule(const Tensor& w, UpdateRule rule) : Optimizer({w}, {.name = "ByRule"}), rule_(std::move(rule)) {}

 private:
  void update(const std::vector<hs::optim::Update>& updates) override { rule_(updates[0]); }

  UpdateRule rule_;
};

/// The weight after two steps from 0, with a gradient of 1.
Tensor after_two_steps(hs::Device device, const UpdateRule& rule) {
  Tensor w = parameter({0}, device);
  ByRule optimizer(w, rule);
  for (int step = 0; step < 2; ++step) {
    optimizer.backward(hs::sum(w));
    optimizer.step();
  }
  return w;
}

struct Accumulator : hs::nn::Layer<Accumulator> {
  Tensor forward(const Tensor& x) const { return x + total; }

  Tensor total = add_buffer("total", hs::zeros({2}));
};

}  // namespace

TEST_CASE("a write into a result on the tape is refused, by whatever name", "[device][writes]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1, 2}, device);
  const Tensor h = 2 * w;
  const Tensor zero = hs::zeros({}, {.device = device});
  const std::vector<std::string> message = {"assign", "result of mul", "hs::where", "hs::masked_fill"};
  check_error([&] { hs::assign(h, zero); }, message);
  check_error([&] { hs::assign(hs::slice(h, 0, 0, 1), zero); }, message);
  check_error([&] { hs::assign(hs::slice(h, 0, 0, 1), zero - inf); }, message);
  check_error([&] { hs::assign(hs::detach(h), zero); }, message);
  check_error([&] { hs::assign(hs::detach(h).set_requires_grad(), zero); }, message);
  check_error([&] { hs::assign({w, h}, {zero, zero}); }, {"tensor 1"});
  {
    const hs::NoGrad no_grad;
    check_error([&] { hs::assign(hs::select(h, 0, 0), zero); }, message);
  }
  check_close(hs::cat({w, h}), {1, 2, 2, 4}, 0);
  check_close(hs::grad(hs::sum(h), {w})[0], {2, 2}, 0);

  // Once its graph is freed or gone, a result is only data.
  CHECK(hs::assign(h, zero - inf));
  check_error([&] { hs::grad(hs::sum(h), {w}); }, {"freed"});
  const Tensor data = hs::detach(3 * w);
  CHECK(hs::assign(data, zero));
  check_close(hs::cat({h, data}), {-inf, -inf, 0, 0}, 0);
}

TEST_CASE("a value on the tape is written only into state", "[device][writes]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1, 2}, device);
  const Tensor out = hs::zeros({2, 2}, {.device = device});
  check_error([&] { hs::assign(hs::select(out, 0, 0), 5 * w); }, {"assign", "on the tape", "hs::stack", "hs::detach"});
  check_error([&] { hs::assign(out, w); }, {"on the tape"});
  hs::assign(hs::select(out, 0, 0), hs::detach(5 * w));
  {
    const hs::NoGrad no_grad;
    hs::assign(hs::select(out, 0, 1), w);
  }
  check_close(out, {5, 10, 1, 2}, 0);

  hs::backward(hs::sum(w * w));
  hs::assign(w.grad(), w.grad() + w);
  hs::assign(w, w - w.grad());
  hs::assign(hs::select(w, 0, 0), 2 * hs::select(w, 0, 1));
  hs::assign(hs::detach(w), w + 1);
  check_close(w, {-7, -3}, 0);

  Accumulator module;
  module.to(device, hs::float64);
  hs::assign(module.total, module.total + w);
  hs::assign(hs::slice(module.total, 0, 1), hs::sum(w));
  check_close(module.state_dict().at("total"), {-7, -10}, 0);
  const Tensor frozen = parameter({0, 0}, device).set_requires_grad(false);
  hs::assign(frozen, w);
  check_close(frozen, {-7, -3}, 0);
}

TEST_CASE("a gradient can be changed before any optimizer's step", "[device][writes]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1, 2}, device);
  const auto optimizer = make_optimizer(GENERATE("sgd", "adamw", "adahessian"), {w});
  optimizer->backward(hs::sum(w * w));
  hs::assign(w.grad(), w.grad() - w);
  check_close(w.grad(), {1, 2}, 0);
}

TEST_CASE("a write into a copy that passes for a view is refused", "[device][writes]") {
  FOR_EACH_DEVICE();
  hs::nn::Conv2d conv(2, 2, 2);
  conv.to(device);
  const Tensor one = hs::ones({}, {.device = device});
  check_error([&] { hs::assign(hs::flatten(conv.weight, 1), one); }, {"assign", "the parameter itself"});

  const hs::NoGrad no_grad;
  const Tensor x = hs::zeros({2, 3}, {.device = device});
  for (const Tensor& copy : {hs::flatten(conv.weight, 1), hs::contiguous(conv.weight),
                             hs::cast(conv.weight, hs::float64), hs::flatten(hs::transpose(x, 0, 1))}) {
    check_error([&] { hs::assign(copy, one); }, {"assign", "is a copy", "hs::reshape(value, x.shape())"});
    check_error([&] { hs::assign(hs::select(copy, 0, 0), one); }, {"is a copy"});
  }
  if (!device.is_cpu()) {
    const Tensor on_host = hs::to(conv.weight, hs::Device::cpu());
    check_error([&] { hs::assign(on_host, hs::ones({})); }, {"is a copy"});
  }

  // These are plainly tensors of their own.
  for (const Tensor& own : {hs::cast(x, hs::float64), hs::cast(hs::detach(conv.weight), hs::float64),
                            hs::clone(hs::flatten(conv.weight, 1))}) {
    hs::assign(own, one - inf);
    check_close(hs::amax(own), {-inf});
  }
}

TEST_CASE("a write into a temporary is refused, through any chain of views", "[device][writes]") {
  FOR_EACH_DEVICE();
  const Tensor x = hs::zeros({2, 3}, {.device = device});
  const Tensor one = hs::ones({}, {.device = device});
  const Tensor rows = hs::arange(1, {.device = device});
  const std::vector<std::string> message = {"assign", "temporary", "hs::slice"};
  check_error([&] { hs::assign(hs::index_select(x, 0, rows), one); }, message);
  check_error([&] { hs::assign(hs::contiguous(hs::transpose(x, 0, 1)), one); }, message);
  check_error([&] { hs::assign(hs::select(hs::cast(x, hs::float64), 0, 0), one); }, message);
  check_error([&] { hs::assign(hs::slice(hs::flatten(hs::unsqueeze(hs::clone(x), 0)), 0, 1), one); }, message);
  check_error([&] { hs::assign(hs::transpose(x + 1, 0, 1), one); }, message);
  hs::assign(hs::select(hs::flatten(hs::cast(x, hs::float32)), 0, 1), one);
  check_close(x, {0, 1, 0, 0, 0, 0}, 0);
}

TEST_CASE("compound assignment makes a new tensor, and so refuses state", "[device][writes]") {
  FOR_EACH_DEVICE();
  const std::vector<std::string> message = {"+=", "hs::assign(x, x + y)"};
  Accumulator module;
  module.to(device, hs::float64);
  const Tensor w = parameter({1, 2}, device);
  const Tensor frozen = parameter({1, 2}, device).set_requires_grad(false);
  hs::backward(hs::sum(w));
  for (Tensor handle : {module.total, hs::select(module.total, 0, 0), w.grad(), hs::detach(w), frozen}) {
    check_error([&] { handle += 1; }, message);
  }

  Tensor total = hs::zeros({2}, {.device = device});
  const Tensor before = total;
  total += w;
  total *= w;
  Tensor rows = hs::expand(w, {3, 2});
  rows -= total;
  check_close(before, {0, 0}, 0);
  check_close(hs::grad(hs::sum(rows), {w})[0], {-3, -9}, 0);
}

TEST_CASE("an optimizer's state is updated, or the step is an error", "[device][writes]") {
  FOR_EACH_DEVICE();
  const UpdateRule compound = [](const hs::optim::Update& u) {
    Tensor m = u.state("m");
    m *= 0.9;
  };
  check_error([&] { after_two_steps(device, compound); }, {"*=", "hs::assign"});
  const UpdateRule rebinding = [](const hs::optim::Update& u) {
    Tensor m = u.state("m");
    m = 0.5 * m + u.gradient;
    hs::assign(u.parameter, u.parameter - m);
  };
  check_error([&] { after_two_steps(device, rebinding); }, {"ByRule", "state 'm'", "hs::assign(m, value)"});
  const UpdateRule right = [](const hs::optim::Update& u) {
    Tensor g = u.gradient;
    g *= 2;
    Tensor m = u.state("m");
    hs::assign(m, 0.5 * m + g);
    m = m / 2;
    hs::assign(u.parameter, u.parameter - m);
  };
  check_close(after_two_steps(device, right), {-2.5}, 0);
}

TEST_CASE("a module whose member was pointed away from its buffer is an error", "[writes]") {
  Accumulator module;
  const Tensor x = hs::ones({2});
  Tensor local = module.total;
  local = local + x;
  check_close(module(x), {1, 1}, 0);
  module.total = module.total + x;
  check_error([&] { module(x); }, {"'total'", "hs::assign(total, value)"});
}

TEST_CASE("writes through a pointer do not reach what the tape saved", "[writes]") {
  const Tensor w = parameter({1, 1});
  const auto gradient = [&](const Tensor& loss) { return hs::grad(loss, {w})[0]; };

  std::array<float, 2> batch = {1, 2};
  const Tensor borrowed = hs::from_blob(batch.data(), {2});
  const Tensor first = hs::sum(w * borrowed);
  batch = {10, 20};
  check_close(gradient(first + hs::sum(w * borrowed)), {11, 22}, 0);

  const Tensor x = hs::tensor({3, 4}, {2});
  const Tensor before = hs::sum(w * x);
  float* data = hs::data_ptr<float>(x);
  data[0] = 30;
  const Tensor after = hs::sum(w * x);
  data[1] = 40;
  check_close(gradient(before), {3, 4}, 0);
  check_close(gradient(after), {30, 4}, 0);
}

TEST_CASE("another library's writes do not reach what the tape saved", "[device][writes]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1, 1}, device);
  const Tensor x = hs::tensor({3, 4, 5}, {3}, {.device = device});
  const Tensor loss = hs::sum(w * hs::slice(x, 0, 1));
  hs::assign(hs::from_dlpack(hs::to_dlpack<DLManagedTensor>(x)), hs::zeros_like(x));
  check_close(x, {0, 0, 0}, 0);
  check_close(hs::grad(loss, {w})[0], {4, 5}, 0);
}

TEST_CASE("a weight that is written through a pointer is cast afresh", "[writes]") {
  const Tensor weight = hs::ones({1, 1}, {.requires_grad = true});
  const hs::NoGrad no_grad;
  const hs::amp::Autocast autocast(hs::float16);
  float* data = hs::data_ptr<float>(weight);
  check_close(hs::linear(weight, weight), {1});
  *data = 3;
  check_close(hs::linear(weight, weight), {9});
}

}  // namespace test
