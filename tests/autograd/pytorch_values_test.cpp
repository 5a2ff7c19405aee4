// The corners of ops. Expected values are PyTorch's, unless a test says otherwise.
#include <cmath>

#include "halfstep/tests/support.h"

namespace test {
namespace {

void check_typed(const Tensor& actual, hs::DType dtype, const Values& expected) {
  CHECK(actual.dtype() == dtype);
  check_close(actual, expected, 0);
}

Tensor vector_of(const Values& values, hs::DType dtype, hs::Device device) {
  return hs::tensor(values, {std::ssize(values)}, {dtype, device});
}

Tensor gradient_of_sum(const Tensor& y, const Tensor& x) { return hs::grad(hs::sum(y), {x})[0]; }

}  // namespace

TEST_CASE("arange takes real numbers", "[device][corners]") {
  FOR_EACH_DEVICE();
  const hs::TensorOptions here{.device = device};
  check_typed(hs::arange(0.0, 10.0, 2.5, here), hs::float32, {0, 2.5, 5, 7.5});
  check_typed(hs::arange(2.5, here), hs::float32, {0, 1, 2});
  check_typed(hs::arange(0.5F, 2, here), hs::float32, {0.5, 1.5});
  check_typed(hs::arange(1, 0, -0.25, {hs::float16, device}), hs::float16, {1, 0.75, 0.5, 0.25});
  check_typed(hs::arange(1, 6, 2, here), hs::int64, {1, 3, 5});
  CHECK(hs::arange(0, 1, 0.1, here).numel() == 10);
  CHECK(hs::arange(2.0, here).device() == device);
  CHECK(hs::arange(2.0, {.requires_grad = true}).requires_grad());
  check_error([] { hs::arange(0, 1, 0.0); }, {"arange", "not 0"});
  check_error([] { hs::arange(inf); }, {"arange", "finite"});
}

TEST_CASE("integers stay exact in powers and beside large numbers", "[device][corners]") {
  FOR_EACH_DEVICE();
  const Tensor x = vector_of({2, -3}, hs::int64, device);
  check_typed(hs::pow(x, 2), hs::int64, {4, 9});
  check_typed(hs::pow(2, x), hs::int64, {4, 0});
  check_typed(hs::pow(x, 2.0), hs::float32, {4, 9});
  check_typed(hs::pow(vector_of({2, 200}, hs::uint8, device), 2), hs::uint8, {4, 64});
  check_typed(
      hs::pow(vector_of({1, -1, -1, 0, 2}, hs::int64, device), vector_of({-2, -2, -3, -1, -1}, hs::int64, device)),
      hs::int64, {1, 1, -1, 0, 0});
  CHECK(hs::pow(x, 39).to_vector<std::int64_t>()[1] == -4052555153018976267);
  check_error([&] { hs::pow(x, -1); }, {"pow", "hs::pow(x, -1.0)"});

  constexpr std::int64_t large = (std::int64_t{1} << 60) + 1;
  CHECK((x + large).to_vector<std::int64_t>() == std::vector{large + 2, large - 3});
  check_typed(x + large == large + 2, hs::boolean, {1, 0});
}

TEST_CASE("booleans stay booleans beside a bool", "[device][corners]") {
  FOR_EACH_DEVICE();
  const Tensor mask = vector_of({1, 0}, hs::boolean, device);
  check_typed(mask + true, hs::boolean, {1, 1});
  check_typed(mask * true, hs::boolean, {1, 0});
  check_typed(hs::where(mask, false, true), hs::boolean, {0, 1});
  check_typed(hs::where(mask, mask, false), hs::boolean, {1, 0});
  check_typed(hs::where(mask, mask, 0), hs::int64, {1, 0});
  check_typed(mask + 1, hs::int64, {2, 1});
  check_typed(mask * 2.5, hs::float32, {2.5, 0});
  // PyTorch refuses these.
  check_typed(-mask, hs::int64, {-1, 0});
  check_typed(hs::logical_not(mask) - mask, hs::int64, {-1, 1});
}

TEST_CASE("a 16-bit tensor equals the number that it was made from", "[device][corners]") {
  FOR_EACH_DEVICE();
  const Tensor x = vector_of({0.1, 0}, GENERATE(hs::float16, hs::bfloat16), device);
  check_close(x == 0.1, {1, 0}, 0);
  check_close(0.1 <= x, {1, 0}, 0);
  check_close(x > 0.1, {0, 0}, 0);
  check_close(x < 1e-8, {0, 1}, 0);  // PyTorch rounds this bound to 0 in FP16.
}

TEST_CASE("clamp passes on a bound that is NaN", "[device][corners]") {
  FOR_EACH_DEVICE();
  const Tensor x = vector_of({1, 2}, hs::float32, device);
  check_close(hs::clamp(x, nan, 1), {nan, nan});
  check_close(hs::clamp(x, 0, nan), {nan, nan});
  check_close(hs::clamp(x, vector_of({nan, 3}, hs::float32, device)), {nan, 3});
  check_close(hs::clamp(x, {}, vector_of({0, nan}, hs::float32, device)), {0, nan});
}

TEST_CASE("lerp gives each end exactly", "[device][corners]") {
  FOR_EACH_DEVICE();
  const Tensor start = vector_of({1e8, 1}, hs::float32, device);
  const Tensor end = vector_of({1, 1e8}, hs::float32, device);
  check_close(hs::lerp(start, end, 1), {1, 1e8}, 0);
  check_close(hs::lerp(start, end, vector_of({1, 0}, hs::float32, device)), {1, 1}, 0);
}

TEST_CASE("a norm of any order has a finite gradient at zero", "[device][corners]") {
  FOR_EACH_DEVICE();
  const Tensor x = parameter({0, 1, 4}, device);
  check_close(hs::norm(x, {}, {.p = 0.5}), {9}, 1e-5);
  check_close(gradient_of_sum(hs::norm(x, {}, {.p = 0.5}), x), {0, 3, 1.5}, 1e-5);
  const Tensor first = hs::grad(hs::norm(x, {}, {.p = 1.5}), {x}, {.create_graph = true})[0];
  check_close(first, {0, 0.48074985, 0.96149969});
  CHECK(hs::all_finite(gradient_of_sum(first, x)));
  const Tensor zero = parameter({0, 0}, device);
  check_close(gradient_of_sum(hs::norm(zero, {}, {.p = 0.5}), zero), {0, 0}, 0);
}

// PyTorch gives NaN. These are the limits.
TEST_CASE("kl_div takes the logarithm of a target of zero", "[device][corners]") {
  FOR_EACH_DEVICE();
  const Tensor x = parameter({-1, -inf, -2}, device);
  const Tensor target = parameter({-inf, -inf, 0}, device);
  const Tensor terms = hs::kl_div(x, target, {.reduction = hs::Reduction::none, .log_target = true});
  check_close(terms, {0, 0, 2});
  check_close(hs::cat(hs::grad(hs::sum(terms), {x, target})), {0, 0, -1, 0, 0, 3});
}

TEST_CASE("a 16-bit derivative of several steps is rounded once", "[device][corners]") {
  FOR_EACH_DEVICE();
  const auto [dtype, rounding] = GENERATE(std::pair(hs::float16, 0x1p-11), std::pair(hs::bfloat16, 0x1p-8));
  const Tensor x = parameter({0.3, 1.5, 1.7, 2, 2.3, 2.5, 3}, device, dtype);
  const auto exact = [](const Tensor& t) { return hs::cast(hs::detach(t), hs::float64); };
  // As in PyTorch, the first two start from the rounded result.
  const Tensor t = exact(hs::tanh(x));
  check_close(gradient_of_sum(hs::tanh(x), x), 1 - t * t, 0, rounding);
  const Tensor s = exact(hs::sigmoid(x));
  check_close(gradient_of_sum(hs::sigmoid(x), x), s * (1 - s), 0, rounding);
  check_close(gradient_of_sum(hs::erf(x), x), 1.1283791670955126 * hs::exp(-exact(x) * exact(x)), 0, rounding);

  // 1 / b^2 is beyond FP16, and the gradient is not.
  const Tensor b = parameter({0x1p-10}, device, dtype);
  check_close(gradient_of_sum(0x1p-8 * (1 / b), b), {-0x1p12}, 0);
}

TEST_CASE("interpolate picks PyTorch's pixels", "[device][corners]") {
  FOR_EACH_DEVICE();
  const auto row = [&](std::int64_t width, const hs::InterpolateOptions& options) {
    return hs::flatten(
        hs::interpolate(hs::reshape(hs::arange(width, {hs::float32, device}), {1, 1, 1, width}), options));
  };
  check_close(hs::slice(row(2, {.size = {{1, 82}}}), 0, 40, 43), {0, 0, 1}, 0);
  check_close(hs::select(row(12, {.size = {{1, 74}}}), 0, 37), {5}, 0);
  check_close(hs::slice(row(5, {.scale_factor = 2.1}), 0, 0, 10), {0, 0, 1, 1, 2, 2, 3, 3, 4, 4}, 0);
  for (const auto mode : {hs::Interpolation::nearest, hs::Interpolation::bilinear}) {
    check_close(row(5, {.scale_factor = 1.1, .mode = mode}), {0, 1, 2, 3, 4}, 0);
  }
}

TEST_CASE("masked_fill keeps the dtype", "[device][corners]") {
  FOR_EACH_DEVICE();
  const Tensor mask = vector_of({1, 0}, hs::boolean, device);
  const auto filled = [&](hs::DType dtype, const hs::Operand& value) {
    return hs::masked_fill(hs::ones({2}, {dtype, device}), mask, value);
  };
  check_typed(filled(hs::int64, 2.5), hs::int64, {2, 1});
  check_typed(filled(hs::boolean, 0), hs::boolean, {0, 1});
  check_typed(filled(hs::float16, -inf), hs::float16, {-inf, 1});
  check_error([&] { filled(hs::int64, -inf); }, {"masked_fill", "int64 cannot hold -inf", "hs::cast"});
  check_error([&] { filled(hs::uint8, 300); }, {"masked_fill", "uint8 cannot hold 300"});
  check_error([&] { hs::masked_fill(mask, hs::ones({2}, {.device = device}), 0); }, {"masked_fill", "mask == 0"});

  // PyTorch refuses these. A row that is all hidden must not turn to NaN.
  check_typed(filled(hs::float16, -1e9), hs::float16, {-65504, 1});
  check_close(hs::softmax(hs::masked_fill(filled(hs::float16, 0), mask + true, -1e9), 0), {0.5, 0.5}, 0);
  CHECK(hs::all_finite({filled(hs::bfloat16, -1e300), filled(hs::float32, 1e300)}));
}

TEST_CASE("a new tensor refuses integers that its dtype cannot hold", "[corners]") {
  check_error([] { hs::full({2}, 300, {hs::uint8}); }, {"full", "uint8 cannot hold 300"});
  check_error([] { hs::full_like(hs::arange(2), nan); }, {"full_like", "int64 cannot hold nan"});
  check_error([] { hs::randint(300, {2}, {hs::uint8}); }, {"randint", "0 to 299"});
  check_error([] { hs::randperm(3000, {hs::float16}); }, {"randperm", "float16"});
  CHECK(hs::amax(hs::randint(256, {4000}, {hs::uint8})).item() == 255);
}

TEST_CASE("a boolean index is refused, with advice that works", "[device][corners]") {
  FOR_EACH_DEVICE();
  const Tensor x = vector_of({10, 11, 12, 13}, hs::float32, device);
  const Tensor mask = vector_of({0, 1, 0, 1}, hs::boolean, device);
  const std::string advice = "hs::nonzero";
  check_error([&] { hs::index_select(x, 0, mask); }, {"index_select", advice});
  check_error([&] { hs::gather(x, 0, mask); }, {"gather", advice});
  check_close(hs::index_select(x, 0, hs::flatten(hs::nonzero(mask))), {11, 13}, 0);
}

}  // namespace test
