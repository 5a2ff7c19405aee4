// While AdaHessian probes, a CPU with AVX-512 takes BF16 products with signs in fixed point.
#include "halfstep/kernels/probing.h"

#include <cmath>
#include <tuple>

#include "halfstep/tests/support.h"

namespace test {
namespace {

Tensor random_signs(const hs::Shape& shape) { return hs::cast(hs::randint(2, shape) * 2 - 1, hs::bfloat16); }

Tensor probed_linear(const Tensor& x, const Tensor& signs, const Tensor& bias = {}) {
  const hs::kernels::Probing probing;
  return hs::linear(x, signs, bias);
}

/// Each row has the error of one rounding, however small it is beside the others.
void check_rows(const Tensor& actual, const Tensor& expected) {
  const Tensor norms = hs::sqrt(hs::mean(expected * expected, 1, {.keepdim = true}));
  CHECK(relative_error({hs::cast(actual, hs::float64) / norms}, {expected / norms}) <= 0x1p-9);
}

Tensor exact_linear(const Tensor& x, const Tensor& signs) {
  return hs::linear(hs::cast(x, hs::float64), hs::cast(signs, hs::float64));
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

}  // namespace test
