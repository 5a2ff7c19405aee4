// While AdaHessian probes, a CPU takes some 16-bit products in fixed point: with AVX-512 those with signs, and with
// AVX2 the dense ones.
#include "halfstep/kernels/probing.h"

#include <cmath>
#include <tuple>

#include "halfstep/tests/support.h"

namespace test {
namespace {

Tensor random_signs(const hs::Shape& shape) { return hs::cast(hs::randint(2, shape) * 2 - 1, hs::bfloat16); }

Tensor probed_linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {}) {
  const hs::kernels::Probing probing;
  return hs::linear(x, weight, bias);
}

Tensor laid_by_columns(const Tensor& m) { return hs::transpose(hs::contiguous(hs::transpose(m, 0, 1)), 0, 1); }

Tensor row_norms(const Tensor& m) { return hs::sqrt(hs::mean(m * m, 1, {.keepdim = true})); }

/// Each row has the error of one rounding, however small it is beside the others.
void check_rows(const Tensor& actual, const Tensor& expected) {
  const Tensor norms = row_norms(expected);
  CHECK(relative_error({hs::cast(actual, hs::float64) / norms}, {expected / norms}) <= 0x1p-9);
}

Tensor exact_linear(const Tensor& x, const Tensor& weight) {
  return hs::linear(hs::cast(x, hs::float64), hs::cast(weight, hs::float64));
}

}  // namespace

TEST_CASE("a product with a probe's signs matches FP64, in both layouts and for rows of any size") {
  hs::manual_seed(0);
  const auto [rows, depth, columns] =
      GENERATE(std::tuple(75, 531, 590), std::tuple(64, 64, 64), std::tuple(97, 256, 70));
  const bool by_rows = GENERATE(false, true);
  // With heavy tails, one element often dwarfs the rest of its row.
  const double tails = GENERATE(0, 4);
  const Tensor sizes = hs::exp(hs::rand({rows, 1}) * 80 - 40) * hs::exp(tails * hs::randn({rows, depth}));
  const Tensor x = hs::cast(hs::randn({rows, depth}) * sizes, hs::bfloat16);
  const Tensor signs =
      0.75 * (by_rows ? hs::transpose(random_signs({depth, columns}), 0, 1) : random_signs({columns, depth}));
  check_rows(probed_linear(x, signs), exact_linear(x, signs));
}

TEST_CASE("the largest sums fit the tables of a product with a probe's signs, and a bias is added") {
  hs::manual_seed(0);
  const Tensor signs = random_signs({70, 300});
  const Tensor bias = hs::cast(hs::randint(-9, 10, {70}), hs::bfloat16);
  // Every BF16 value from 1 to 2 fills a row, and the row after them is all zeros.
  const Tensor steps = hs::reshape(hs::arange(129), {129, 1});
  const Tensor x = hs::cast(hs::where(steps == 128, 0, 1 + steps / 128) * hs::ones({300}), hs::bfloat16);
  const Tensor expected = hs::cast(exact_linear(x, signs) + bias, hs::bfloat16);
  CHECK(relative_error({probed_linear(x, signs, bias)}, {expected}) == 0);
}

TEST_CASE("a product with a probe's signs keeps values that fixed point cannot hold") {
  hs::manual_seed(0);
  const double value = GENERATE(inf, std::nan(""), 0x1p120, 0x1p-120);
  const Tensor is_there = hs::reshape(hs::arange(100 * 300) == 60 * 300 + 299, {100, 300});
  const Tensor is_in_row = hs::reshape(hs::arange(100) == 60, {100, 1});
  const Tensor x = hs::cast(hs::where(is_there, value, hs::where(is_in_row, 0, hs::ones({100, 300}))), hs::bfloat16);
  const Tensor signs = random_signs({70, 300});
  const Tensor y = hs::cast(probed_linear(x, signs), hs::float64);
  const Tensor expected = exact_linear(x, signs);
  const Tensor agrees = hs::where(expected != expected, y != y, y == expected);
  CHECK(hs::sum(hs::cast(agrees, hs::float32)).item() == 100 * 70);
}

TEST_CASE("outside a probe, a product with signs keeps small terms beside large ones") {
  const Tensor places = hs::arange(64) + hs::zeros({64, 1}, {.dtype = hs::int64});
  const Tensor large = hs::where(places == 0, 1024, hs::where(places == 1, -1024, hs::zeros({64, 64})));
  const Tensor x = hs::cast(hs::where(places == 63, 0x1p-8, large), hs::bfloat16);
  const Tensor signs = hs::ones_like(x);
  probed_linear(x, signs);
  CHECK(hs::min(hs::linear(x, signs)).item() == 0x1p-8);
}

TEST_CASE("a dense product in a probe matches FP64, in all layouts and for rows and columns of any size") {
  hs::manual_seed(0);
  const auto [rows, depth, columns] = GENERATE(std::tuple(131, 531, 275), std::tuple(256, 128, 256));
  const hs::DType dtype = GENERATE(hs::float16, hs::bfloat16);
  const int layouts = GENERATE(0, 1, 2, 3);
  const bool is_half = dtype == hs::float16;
  const auto sizes = [&](std::int64_t count) { return hs::exp((hs::rand({count, 1}) - 0.5) * (is_half ? 4 : 60)); };
  const Tensor x_sizes = sizes(rows);
  const Tensor w_sizes = sizes(columns);
  const Tensor x = hs::cast(hs::randn({rows, depth}) * x_sizes, dtype);
  const Tensor w = hs::cast(hs::randn({columns, depth}) * w_sizes, dtype);
  const Tensor y = probed_linear(layouts % 2 == 0 ? x : laid_by_columns(x), layouts < 2 ? w : laid_by_columns(w));
  const Tensor scales = exact_linear(x_sizes, w_sizes);
  // Rounding the result alone errs by about 0.4 of this bound.
  CHECK(relative_error({y / scales}, {exact_linear(x, w) / scales}) <= (is_half ? 0x1p-11 : 0x1p-8));
}

TEST_CASE("the largest elements and sums fit the integers of a dense product in a probe, and a bias is added") {
  // Every BF16 value from 1 to 2 fills the start of a row, and a tiny one the rest, since zeros would be passed over.
  const std::int64_t filled = GENERATE(1, 2, 3, 128, 300);
  const double sign = GENERATE(1, -1);
  const Tensor steps = hs::reshape(hs::arange(129), {129, 1});
  const Tensor x = hs::cast(hs::where(hs::arange(300) < filled, 1 + steps / 128, 0x1p-60), hs::bfloat16);
  const Tensor bias = hs::cast(hs::arange(129) - 64, hs::bfloat16);
  const Tensor expected = hs::cast(exact_linear(x, sign * x) + bias, hs::bfloat16);
  const Tensor y = probed_linear(x, sign * x, bias);
  CHECK(hs::max(hs::abs(hs::cast(y, hs::float64) - expected)).item() <= 0x1p-50);
}

TEST_CASE("a dense product in a probe keeps values that fixed point cannot hold") {
  hs::manual_seed(0);
  const double value = GENERATE(inf, std::nan(""), 0x1p120, 0x1p-120, 0.0);
  const bool is_on_left = GENERATE(false, true);
  const Tensor is_there = hs::reshape(hs::arange(140 * 300) == 60 * 300 + 299, {140, 300});
  const Tensor is_in_row = hs::reshape(hs::arange(140) == 60, {140, 1});
  const auto small_numbers = [] { return hs::cast(hs::randint(1, 9, {140, 300}), hs::bfloat16); };
  Tensor x = hs::cast(hs::where(is_there, value, hs::where(is_in_row, 0, small_numbers())), hs::bfloat16);
  Tensor w = small_numbers();
  if (!is_on_left) std::swap(x, w);
  const Tensor y = probed_linear(x, w);
  const Tensor expected = hs::cast(exact_linear(x, w), hs::bfloat16);
  const Tensor agrees = hs::where(expected != expected, y != y, y == expected);
  CHECK(hs::sum(hs::cast(agrees, hs::float32)).item() == 140 * 140);
}

TEST_CASE("a dense product in a probe gives the same bits with any number of threads") {
  hs::manual_seed(0);
  const Tensor x = hs::cast(hs::randn({300, 531}), hs::float16);
  const Tensor w = hs::cast(hs::randn({275, 531}), hs::float16);
  const int threads = hs::num_threads();
  hs::set_num_threads(1);
  const Tensor alone = probed_linear(x, w);
  hs::set_num_threads(3);
  const Tensor shared = probed_linear(x, w);
  hs::set_num_threads(threads);
  CHECK(relative_error({shared}, {alone}) == 0);
}

TEST_CASE("a checkpoint that a probe runs again gives the curvature of a plain call") {
  hs::manual_seed(0);
  hs::nn::Linear first(256, 256);
  hs::nn::Linear second(256, 256);
  const Tensor x = hs::randn({256, 256});
  const auto block = [&](const Tensor& in) { return hs::tanh(second(hs::tanh(first(in)))); };
  const auto curvature = [&](bool recompute) {
    hs::optim::AdaHessian optimizer({first.weight}, {}, hs::amp::GradScaler({.init_scale = 256}));
    optimizer.zero_grad();
    const hs::amp::Autocast autocast(hs::float16);
    optimizer.backward(hs::mean(hs::sum(recompute ? hs::checkpoint(block, x) : block(x), 1)));
    return optimizer.hessian_diagonal(first.weight);
  };
  CHECK(relative_error({curvature(true)}, {curvature(false)}) == 0);
}

TEST_CASE("outside a probe, or in FP32, a dense product keeps small terms beside large ones") {
  const Tensor places = hs::arange(256) + hs::zeros({256, 1}, {.dtype = hs::int64});
  const Tensor x = hs::where(places == 0, 1024, hs::where(places == 1, -1024, hs::full({256, 256}, 0x1p-8)));
  const Tensor w = 1 + hs::reshape(hs::arange(256), {256, 1}) * hs::cast(places == 2, hs::float32);
  const Tensor expected = exact_linear(x, w);
  CHECK(relative_error({probed_linear(x, w)}, {expected}) == 0);
  const Tensor y = hs::linear(hs::cast(x, hs::float16), hs::cast(w, hs::float16));
  CHECK(relative_error({y}, {expected}) == 0);
}

}  // namespace test
