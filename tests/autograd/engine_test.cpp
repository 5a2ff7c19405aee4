#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("backward accumulates into leaves, and grad leaves them alone", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor a = parameter({1, 2}, device);
  const Tensor b = parameter({3, 4}, device);
  CHECK_FALSE(a.grad().defined());
  hs::backward(hs::sum(a + b));
  hs::backward(hs::sum(a * b * a));
  check_close(a.grad(), {7, 17}, 0);
  check_close(b.grad(), {2, 5}, 0);
  CHECK_FALSE(a.grad().requires_grad());

  const Tensor middle = a * b;
  const Tensor seed = hs::tensor({1, -1}, {2}, {.device = device});
  const std::vector<Tensor> gradients = hs::grad(middle * middle + middle, {middle, b, b}, {.grad_outputs = {seed}});
  check_close(hs::cat(gradients), {7, -17, 7, -34, 7, -34}, 0);
  check_close(seed, {1, -1}, 0);
  check_close(b.grad(), {2, 5}, 0);
}

TEST_CASE("NoGrad and detach keep ops off the tape") {
  const Tensor w = parameter({1});
  {
    const hs::NoGrad guard;
    CHECK_FALSE((w * 2).requires_grad());
  }
  CHECK((w * 2).requires_grad());
  check_close(hs::grad(hs::detach(w) * w, {w})[0], {1}, 0);
}

TEST_CASE("N5: a chain of a million ops runs backward and is freed") {
  const Tensor w = parameter({1});
  const std::int64_t before = hs::memory_stats().live_bytes;
  Tensor x = w;
  for (int i = 0; i < 1'000'000; ++i) x = hs::abs(x);
  CHECK(hs::grad(x, {w})[0].item() == 1);
  x = {};
  CHECK(hs::memory_stats().live_bytes == before);
}

TEST_CASE("a tensor that changed after the tape saved it is an error") {
  const Tensor w = parameter({1, 2});
  const Tensor square = hs::sum(w * w);
  const Tensor doubled = hs::sum(w * 2);
  hs::assign(hs::narrow(w, 0, 0, 1), hs::zeros({}));
  check_error([&] { hs::backward(square); }, {"mul", "shape (2)", "changed", "version 0, now 1", "before step"});
  CHECK_FALSE(w.grad().defined());
  hs::backward(doubled);  // It saved nothing.
  check_close(w.grad(), {2, 2}, 0);
}

TEST_CASE("a second backward needs a retained graph") {
  const Tensor w = parameter({3});
  const Tensor loss = hs::exp(w - 3);
  hs::backward(loss, {.retain_graph = true});
  hs::backward(loss);
  check_error([&] { hs::backward(loss); }, {"backward", "freed", ".retain_graph = true"});
  check_close(w.grad(), {2});
}

TEST_CASE("grad says what to call when there is nothing to differentiate") {
  const Tensor w = parameter({1, 2});
  const Tensor other = parameter({1});
  check_error([&] { hs::grad(hs::sum(w), {w, other}); }, {"does not depend on input 1", ".allow_unused = true"});
  check_close(hs::grad(hs::sum(w), {other}, {.allow_unused = true})[0], {0}, 0);
  check_error([&] { hs::grad(hs::sum(w), {hs::ones({2})}); }, {"input 0", "set_requires_grad"});
  check_error([&] { hs::grad(w * 2, {w}); }, {"shape (2)", ".grad_outputs"});
  check_error([&] { hs::backward(w * 2); }, {"one element", "sum or mean"});
  check_error([&] { hs::grad(hs::sum(hs::grad(hs::sum(w * w), {w})[0]), {w}); }, {".create_graph = true"});
  check_error([&] { hs::backward(hs::mean(w > 1)); }, {"no derivative", "sigmoid"});
  check_error([&] { hs::grad(hs::argmax(w), {w}); }, {"no derivative", "softmax"});
  check_error([&] { hs::backward(hs::sum(w * hs::cast(w, hs::int64))); },
              {"cast to int64 has no derivative", "detach"});
  check_error([] { hs::arange(2).set_requires_grad(true); }, {"floating", "int64"});
}

TEST_CASE("gradcheck catches a wrong derivative at the order where it is wrong") {
  const Tensor x = parameter({0.5, 1.5}, {}, hs::float64);
  const auto cut = [](const std::vector<Tensor>& in) { return in[0] * hs::detach(in[0]); };
  check_error([&] { hs::gradcheck(cut, {x}); }, {"derivative 1", "input 0"});
  // Its value and slope are those of x^2, but its slope is a constant.
  const auto tangent = [](const std::vector<Tensor>& in) {
    return hs::detach(in[0]) * (2 * in[0] - hs::detach(in[0]));
  };
  CHECK(hs::gradcheck(tangent, {x}));
  check_error([&] { hs::gradcheck(tangent, {x}, {.order = 2}); }, {"derivative 2"});
  check_error([&] { hs::gradcheck(cut, {parameter({1})}); }, {"float64"});
}

}  // namespace test
