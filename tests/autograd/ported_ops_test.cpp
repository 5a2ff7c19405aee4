// What the op table cannot say of the ops that a port from PyTorch needs: their rules, their errors and their cost.
#include <numeric>

#include "halfstep/autograd/dispatch/observer.h"
#include "halfstep/tests/support.h"

namespace test {

using hs::Slice;

TEST_CASE("subscripts follow PyTorch's rules", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = hs::reshape(hs::arange(24, {.device = device}), {2, 3, 4});
  const Tensor two = hs::tensor({1, 0}, {2}, {hs::int64, device});
  // Positions that are apart come first, and a number does not part them.
  check_close(hs::index(x, {two, Slice{}, two}), {13, 17, 21, 0, 4, 8}, 0);
  CHECK(hs::index(x, {0, Slice{}, two}).shape() == hs::Shape{3, 2});
  check_close(hs::index(x, {two == 1, hs::ellipsis, -1}), {3, 7, 11}, 0);
  check_close(hs::select(hs::nonzero((x == 6) | (x == 23)), 0, 0), {0, 1, 2}, 0);
  check_close(hs::index(hs::index_put(x, {(x > 1) & !(x == 3)}, 9), {0, 0}), {0, 1, 9, 3}, 0);
  check_close(hs::index(hs::index_put(x, {0, 0, Slice{1, 3}}, -1), {0, 0}), {0, -1, -1, 3}, 0);
  hs::assign(hs::index(x, {1, 2, Slice{2}}), two);
  check_close(hs::index(x, {1, 2}), {20, 21, 1, 0}, 0);
  // An index may be smaller than the tensor.
  check_close(
      hs::scatter(hs::zeros({2, 2}, {.device = device}), 1, hs::unsqueeze(two, 0), hs::eye(3, {.device = device}) + 1),
      {1, 2, 0, 0}, 0);
}

TEST_CASE("a bad subscript, mask or equation is named, with its op and values") {
  const Tensor x = hs::zeros({2, 3});
  const Tensor five = hs::full({1}, 5, {.dtype = hs::int64});
  check_error([&] { hs::index(x, {0, 3}); }, {"index:", "index 3", "(2, 3)"});
  check_error([&] { hs::index(x, {five - 5, five}); }, {"index:", "index 5", "0 to 2"});
  check_error([&] { hs::index_put(x, {-five}, 1); }, {"index_put:", "index -5"});
  check_error([&] { hs::index(x, {0, 0, 0}); }, {"3 dimensions", "(2, 3)"});
  check_error([&] { hs::index(x, {hs::zeros({3}) > 0}); }, {"index:", "mask of shape (3)", "(2)"});
  check_error([&] { hs::index_put(x, {0}, hs::ones({2})); }, {"index_put:", "(3)", "(2)"});
  check_error([&] { hs::masked_select(x, hs::zeros({2}) > 0); }, {"masked_select:", "(2)", "(2, 3)"});
  check_error([&] { hs::scatter(x, 0, hs::unsqueeze(five, 0), x); }, {"scatter:", "index 5"});
  check_error([&] { hs::index_add(x, 0, five, hs::ones({1, 3})); }, {"index_add:", "index 5"});
  check_error([&] { hs::one_hot(five, 5); }, {"one_hot:", "index 5"});
  check_error([&] { five & five; }, {"&", "boolean"});
  check_error([&] { hs::einsum("ij,jk->ik", {x, x}); }, {"einsum:", "'j'", "3 and 2"});
  check_error([&] { hs::einsum("ij,jk", {x}); }, {"2 operands", "1 tensors"});
  check_error([&] { hs::einsum("ijk", {x}); }, {"'ijk'", "(2, 3)"});
  check_error([&] { hs::einsum("ij->iq", {x}); }, {"'q'"});
  check_error([&] { hs::einsum("i..->i", {x}); }, {"'i..->i'", "only letters"});
}

TEST_CASE("einsum, eye and linspace give PyTorch's values") {
  const Tensor a = hs::reshape(hs::arange(6.0), {2, 3});
  check_close(hs::einsum("ii", {hs::matmul(a, hs::transpose(a, 0, 1))}), {55}, 0);
  check_close(hs::einsum("ba", {a}), {0, 3, 1, 4, 2, 5}, 0);
  check_close(hs::einsum("i, j -> ji", {hs::arange(2.0), hs::arange(1.0, 4.0)}), {0, 1, 0, 2, 0, 3}, 0);
  check_close(hs::einsum("ij,jk,lk->l", {a, hs::eye(3), a}), {19, 64}, 0);
  check_close(hs::einsum("...j,...j->...", {a, hs::ones({1, 1})}), {3, 12}, 0);
  check_close(hs::linspace(0.1, -0.7, 5, {.dtype = hs::float64}), {0.1, -0.1, -0.3, -0.5, -0.7}, 1e-16);
  check_close(hs::linspace(2, 3, 1), {2}, 0);
}

TEST_CASE("FP32's vector formulas are within a few roundings of the C library's") {
  const Tensor small = hs::exp(hs::linspace(-60, 2.5, 3000));
  const Tensor x = hs::cat({small, -small});
  const Tensor wide = hs::cast(x, hs::float64);
  for (Tensor (*op)(const Tensor&) : {hs::erf, hs::softplus, hs::silu, hs::expm1, hs::sin}) {
    check_close(op(x), op(wide), 0, 2e-6);
  }
  check_close(hs::log1p(small), hs::log1p(hs::cast(small, hs::float64)), 0, 1e-6);
  check_close(hs::gelu(x) / x, hs::gelu(wide) / wide, 1.5e-7, 2e-7);  // The bound of the formula for erfc.
}

TEST_CASE("norms keep a small spread beside a large mean, over many pixels", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = (1e4 + hs::randn({2, 4, 9, 15}, {.device = device})).set_requires_grad();
  const Tensor g = hs::randn_like(x);
  const Tensor wide = hs::cast(x, hs::float64);
  const Tensor one = hs::ones({4}, {hs::float64, device});
  for (const auto& [fused, plain] :
       {std::pair(hs::group_norm(x, 2), hs::detail::plain_group_norm(wide, 2, one, 0 * one, 1e-5)),
        {hs::layer_norm(x, {9, 15}), hs::detail::standardise(wide, {2, 3}, 1e-5)}}) {
    check_close(fused, plain, 1e-3);
    check_close(hs::grad(hs::sum(fused * g), {x})[0], hs::grad(hs::sum(plain * g), {x}, {.retain_graph = true})[0],
                1e-3);
  }
}

TEST_CASE("the gradient of many slices is written once", "[device]") {
  FOR_EACH_DEVICE();
  struct Counter final : hs::detail::Observer {
    void enter(hs::detail::Op /*op*/, const hs::detail::CastHook* /*hook*/) override {}
    void leave() noexcept override {}
    void visit(const hs::detail::Node& /*node*/, std::span<const Tensor> /*cotangents*/) override {}
    void computed(std::span<const Tensor> /*inputs*/, std::span<const Tensor> outputs) override {
      for (const Tensor& output : outputs) elements += output.numel();
    }
    std::int64_t elements = 0;
  };
  const Tensor x = hs::randn({100, 8}, {.device = device, .requires_grad = true});
  Tensor total = hs::zeros({8}, {.device = device});
  for (std::int64_t t = 0; t < 99; ++t) total = total + hs::select(x, 0, t) * hs::select(x, 0, t + 1);
  const bool create_graph = GENERATE(false, true);
  Counter counter;
  const Tensor gradient = hs::grad(hs::sum(total), {x}, {.create_graph = create_graph})[0];
  CHECK(counter.elements < 20 * x.numel());
  check_close(gradient, hs::pad(hs::slice(x, 0, 1), {0, 0, 0, 1}) + hs::pad(hs::slice(x, 0, 0, -1), {0, 0, 1, 0}));
}

TEST_CASE("attention over several strips of queries is its twin, to the second derivative") {
  hs::manual_seed(0);
  const hs::TensorOptions leaf{.requires_grad = true};
  const std::vector x = {hs::randn({1, 4, 130, 40}, leaf), hs::randn({1, 2, 147, 40}, leaf),
                         hs::randn({1, 2, 147, 72}, leaf), hs::randn({130, 147}, leaf)};
  const bool is_causal = GENERATE(false, true);
  const hs::AttentionOptions options{hs::rand({147}) > 0.2, 0.1, {}, is_causal, x[3], is_causal ? 17 : 0, true};
  const auto results = [&](decltype(&hs::detail::plain_attention) method) {
    hs::manual_seed(1);
    const Tensor y = method(x[0], x[1], x[2], options);
    std::vector<Tensor> all = hs::grad(hs::sum(y * y), x, {.create_graph = true});
    for (const Tensor& second : hs::grad(all, x, {.grad_outputs = x})) all.push_back(second);
    all.push_back(y);
    return all;
  };
  const std::vector<Tensor> expected = results(hs::detail::plain_attention);
  const std::vector<Tensor> found = results(hs::scaled_dot_product_attention);
  for (std::size_t i = 0; i < found.size(); ++i) CHECK(relative_error({found[i]}, {expected[i]}) < 1e-5);
}

TEST_CASE("on the CPU, attention's memory is linear in the length") {
  const auto peak = [](std::int64_t length) {
    const std::int64_t before = hs::memory_stats().live_bytes;
    hs::reset_peak_memory();
    const Tensor x = hs::randn({length, 8}, {.requires_grad = true});
    hs::backward(hs::sum(hs::scaled_dot_product_attention(x, x, x, {.is_causal = true})));
    return static_cast<double>(hs::memory_stats().peak_bytes - before);
  };
  CHECK(peak(1024) < 2.2 * peak(512));
}

TEST_CASE("large tensors in any layout are mapped and summed as small ones are") {
  hs::manual_seed(0);
  const hs::DType dtype = GENERATE(hs::float32, hs::float16, hs::int64);
  const Tensor x = hs::randint(-9, 9, {70, 3, 300}, {.dtype = dtype});
  const Values values = x.to_vector<double>();
  const Values turned = (hs::zeros({300, 3, 70}, {.dtype = dtype}) + hs::transpose(x, 0, 2)).to_vector<double>();
  const Values narrow = hs::clone(hs::slice(x, 2, 5, 50)).to_vector<double>();
  Values columns(300);
  std::int64_t wrong = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    wrong += turned[i % 300 * 210 + i / 300 % 3 * 70 + i / 900] != values[i] ? 1 : 0;
    wrong += i % 300 >= 5 && i % 300 < 50 && narrow[i / 300 * 45 + i % 300 - 5] != values[i] ? 1 : 0;
    columns[i % 300] += values[i];
  }
  CHECK(wrong == 0);
  check_close(hs::sum(x, {0, 1}), columns, 0);
  check_close(hs::sum(hs::cast(x, hs::float32)), {std::accumulate(columns.begin(), columns.end(), 0.0)}, 0);
}

TEST_CASE("set_grad gives an optimizer the gradient to step by", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1, 2}, device);
  hs::optim::SGD optimizer({w}, {.lr = 1});
  w.set_grad(hs::full({2}, 0.5, {hs::float16, device}));
  CHECK(optimizer.step().applied());
  check_close(w, {0.5, 1.5}, 0);
  check_error([&] { w.set_grad(hs::ones({3}, {.device = device})); }, {"set_grad", "(2)", "(3)"});
  check_error([&] { (2 * w).set_grad(w); }, {"set_grad", "leaf"});
}

}  // namespace test
