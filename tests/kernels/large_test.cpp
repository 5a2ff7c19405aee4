// The op table's tensors are small. These reach the paths that only large ones take: threads, split reductions,
// Winograd's convolution and the widening of a batch in slices.
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/fused/norms.h"
#include "halfstep/kernels/cpu/matmul/padding.h"
#include "halfstep/tests/support.h"

namespace test {
namespace {

using Operation = std::function<Tensor(const std::vector<Tensor>&)>;

/// The result and its gradients, from inputs that BF16 holds exactly.
std::vector<Tensor> result_and_gradients(const Operation& op, const std::vector<hs::Shape>& shapes, hs::Device device,
                                         hs::DType dtype) {
  hs::manual_seed(0);
  const auto draw = [&](const hs::Shape& shape) {
    return hs::to(hs::cast(hs::randint(-64, 65, shape) / 64, dtype), device);
  };
  std::vector<Tensor> inputs;
  inputs.reserve(shapes.size());
  for (const hs::Shape& shape : shapes) inputs.push_back(draw(shape).set_requires_grad());
  const Tensor y = op(inputs);
  std::vector<Tensor> all = hs::grad(y, inputs, {.grad_outputs = {draw(y.shape())}});
  all.push_back(y);
  return all;
}

/// In 16 bits the error is that of one rounding, whose root mean square is under half of its bound.
void check_against_fp64(const Operation& op, const std::vector<hs::Shape>& shapes, hs::Device device) {
  const std::vector<Tensor> expected = result_and_gradients(op, shapes, {}, hs::float64);
  for (const auto& [dtype, bound] : {std::pair(hs::float32, 2e-6), {hs::float16, 0x1p-12}, {hs::bfloat16, 0x1p-9}}) {
    const std::vector<Tensor> actual = result_and_gradients(op, shapes, device, dtype);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      INFO(dtype << ", tensor " << i);
      CHECK(relative_error({actual[i]}, {expected[i]}) <= bound);
    }
  }
}

}  // namespace

// Libraries choose a kernel by the shape, and not all of their kernels have these two virtues.
TEST_CASE("16-bit products keep an overflow to -inf, and round once with a bias", "[device]") {
  FOR_EACH_DEVICE();
  const hs::DType dtype = GENERATE(hs::float16, hs::bfloat16);
  const std::int64_t channels = GENERATE(3, 20, 64);
  INFO(dtype << ", " << channels << " channels");
  const auto all = [&](const hs::Shape& shape, double value) { return hs::full(shape, value, {dtype, device, true}); };
  const hs::Shape image = {4, channels, 10, 10};
  const hs::Shape filter = {channels, channels, 3, 3};
  const double large = dtype == hs::float16 ? 0x1p10 : 0x1p70;
  const Tensor x = all(image, -large);
  const Tensor w = all(filter, -large);
  std::vector<Tensor> overflows = hs::grad(hs::conv2d(x, w, {.padding = 1}), {x, w}, {{all(image, large)}});
  overflows.push_back(hs::conv2d(x, -w, {.padding = 1}));
  overflows.push_back(hs::linear(hs::reshape(x, {-1, channels}), all({channels, channels}, large)));
  for (const Tensor& overflow : overflows) CHECK(hs::max(overflow).item() == -inf);

  // The result is (1 + 2^-6)^2 - 1, of which a rounded square would lose the 2^-12.
  const auto one_weight = [&](const hs::Shape& shape) {
    return hs::reshape(hs::arange(shape.numel(), {.device = device}) == 0, shape) * all({}, 1 + 0x1p-6);
  };
  const Tensor bias = all({channels}, -1);
  const Tensor input = all(image, 1 + 0x1p-6);
  CHECK(hs::max(hs::conv2d(input, one_weight(filter), {.bias = bias})).item() == 0x1p-5 + 0x1p-12);
  CHECK(hs::max(hs::conv_transpose2d(input, one_weight(filter), {.bias = bias})).item() == 0x1p-5 + 0x1p-12);
  CHECK(hs::max(hs::linear(all({400, channels}, 1 + 0x1p-6), one_weight({channels, channels}), bias)).item() ==
        0x1p-5 + 0x1p-12);
}

TEST_CASE("a lookup's gradient adds repeated rows, whether rows or positions are fewer", "[device]") {
  FOR_EACH_DEVICE();
  const std::int64_t rows = GENERATE(9, 700);
  const Tensor ids = hs::clamp(hs::randint(-rows, rows, {300}), 0);  // Half of them are 0, as padding is.
  check_against_fp64([&](const auto& x) { return hs::embedding(hs::to(ids, x[0].device()), x[0]); }, {{rows, 150}},
                     device);
}

TEST_CASE("large convolutions match FP64", "[device]") {
  FOR_EACH_DEVICE();
  const Operation same = [](const auto& x) { return hs::conv2d(x[0], x[1], {.padding = 1}); };
  SECTION("ragged tiles and channels") { check_against_fp64(same, {{7, 33, 10, 15}, {71, 33, 3, 3}}, device); }
  SECTION("tiles in several ranges") { check_against_fp64(same, {{3, 32, 60, 60}, {32, 32, 3, 3}}, device); }
  SECTION("filters in several parts") { check_against_fp64(same, {{64, 250, 3, 4}, {270, 250, 3, 3}}, device); }
  SECTION("whole blocks of channels") { check_against_fp64(same, {{9, 64, 12, 12}, {128, 64, 3, 3}}, device); }
  SECTION("with a bias") {
    const Operation biased = [](const auto& x) { return hs::conv2d(x[0], x[1], {.bias = x[2], .padding = 1}); };
    check_against_fp64(biased, {{4, 32, 16, 16}, {40, 32, 3, 3}, {40}}, device);
    check_against_fp64(biased, {{20, 32, 16, 16}, {200, 32, 3, 3}, {200}}, device);
  }
  SECTION("transposed, with a bias") {
    const auto enlarged = [](std::int64_t stride) -> Operation {
      return [=](const auto& x) {
        return hs::conv_transpose2d(x[0], x[1], {.bias = x[2], .stride = stride, .padding = 1});
      };
    };
    check_against_fp64(enlarged(1), {{4, 32, 16, 16}, {32, 40, 3, 3}, {40}}, device);
    check_against_fp64(enlarged(2), {{4, 32, 16, 16}, {32, 40, 4, 4}, {40}}, device);
    // Strides longer than the filter leave pixels that get only the bias, and these many are widened in slices.
    check_against_fp64(enlarged(4), {{5, 3, 32, 32}, {3, 40, 3, 3}, {40}}, device);
  }
  SECTION("BF16's tiles of 7, ragged") { check_against_fp64(same, {{13, 33, 13, 20}, {71, 33, 3, 3}}, device); }
  SECTION("BF16's tiles of 8, ragged") { check_against_fp64(same, {{11, 71, 23, 15}, {33, 71, 3, 3}}, device); }
  SECTION("images that are nowhere negative, as after a ReLU") {
    check_against_fp64([&](const auto& x) { return same({hs::abs(x[0]), x[1]}); }, {{20, 32, 16, 16}, {32, 32, 3, 3}},
                       device);
  }
  SECTION("strided, by patches in two slices") {
    check_against_fp64([](const auto& x) { return hs::conv2d(x[0], x[1], {.stride = 2, .padding = 1}); },
                       {{7, 33, 65, 62}, {35, 33, 3, 3}}, device);
  }
  SECTION("in slices, the last one shorter") {
    const int threads = hs::num_threads();
    hs::set_num_threads(1);
    check_against_fp64([](const auto& x) { return hs::conv2d(x[0], x[1], {.stride = 2, .padding = 1}); },
                       {{9, 16, 80, 80}, {16, 16, 3, 3}}, device);
    hs::set_num_threads(threads);
  }
}

TEST_CASE("a value that is not finite spreads no further than its image in a large convolution", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = hs::ones({4, 32, 16, 16}, {.device = device});
  hs::assign(hs::narrow(hs::flatten(x), 0, 100, 1), hs::full({}, inf, {.device = device}));
  const Tensor y = hs::conv2d(x, hs::ones({32, 32, 3, 3}, {.device = device}), {.padding = 1});
  CHECK_FALSE(hs::all_finite(hs::select(y, 0, 0)));
  CHECK(hs::all_finite(hs::slice(y, 0, 1)));
}

TEST_CASE("large reductions, norms and products match FP64", "[device]") {
  FOR_EACH_DEVICE();
  check_against_fp64([](const auto& x) { return hs::sum(x[0], 0); }, {{3001, 70}}, device);
  check_against_fp64([](const auto& x) { return hs::sum(x[0], {0, 2}); }, {{7, 60, 1501}}, device);
  check_against_fp64([](const auto& x) { return hs::matmul(x[0], x[1]); }, {{131, 257}, {257, 99}}, device);
  check_against_fp64([](const auto& x) { return hs::batch_norm(x[0], {.weight = x[1], .bias = x[2]}); },
                     {{9, 37, 19, 21}, {37}, {37}}, device);
  const Operation with_tail = [](const auto& x) {
    return hs::detail::fused_batch_norm(x[0], {.weight = x[1], .bias = x[2]}, {x[3], true});
  };
  check_against_fp64(with_tail, {{5, 72, 11, 13}, {72}, {72}, {5, 72, 11, 13}}, device);
  for (const std::int64_t channels : {135, 40}) {
    check_against_fp64([](const auto& x) { return hs::max_pool2d(x[0], 3, {.stride = 2, .padding = 1}); },
                       {{3, channels, 11, 13}}, device);
  }
  check_against_fp64([](const auto& x) { return hs::relu(x[0] * x[1]); }, {{3, 20011}, {3, 20011}}, device);
}

TEST_CASE("large products match FP64 in every layout, with ragged edges and several blocks", "[device]") {
  FOR_EACH_DEVICE();
  const Operation linear = [](const auto& x) { return hs::linear(x[0], x[1], x[2]); };
  for (const std::int64_t rows : {1, 3, 203, 271}) check_against_fp64(linear, {{rows, 531}, {301, 531}, {301}}, device);
  check_against_fp64([](const auto& x) { return hs::matmul(hs::transpose(x[0], 1, 2), x[1]); },
                     {{9, 37, 29}, {9, 37, 50}}, device);
}

TEST_CASE("a product with a matrix of signs matches FP64, as does one with a single exception", "[device]") {
  FOR_EACH_DEVICE();
  const bool has_exception = GENERATE(false, true);
  const Operation linear = [&](const auto& x) {
    const Tensor is_last = hs::arange(x[1].numel(), {.device = x[1].device()}) == x[1].numel() - 1;
    Tensor signs = hs::cast(x[1] > 0, x[1].dtype()) * 1.5 - 0.75;
    if (has_exception) signs = hs::where(hs::reshape(is_last, signs.shape()), 64, signs);
    // The result reads the signs by columns, and the input's gradient by rows.
    return hs::linear(x[0], signs + (x[1] - hs::detach(x[1])), x[2]);
  };
  check_against_fp64(linear, {{75, 531}, {590, 531}, {590}}, device);
  check_against_fp64(linear, {{65, 70}, {1100, 70}, {1100}}, device);
  check_against_fp64(linear, {{64, 64}, {64, 64}, {64}}, device);
}

TEST_CASE("a value that is not finite stays in its row of a product with signs", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = hs::ones({70, 70}, {.device = device});
  hs::assign(hs::narrow(hs::select(x, 0, 69), 0, 60, 1), hs::full({}, inf, {.device = device}));
  const Tensor y = hs::matmul(x, -hs::ones_like(x));
  CHECK(hs::select(y, 0, 69).to_vector<double>() == std::vector<double>(70, -inf));
  CHECK(hs::slice(y, 0, 0, 69).to_vector<double>() == std::vector<double>(y.numel() - 70, -70));
}

TEST_CASE("a product with a matrix that is mostly zeros matches FP64, on either side", "[device]") {
  FOR_EACH_DEVICE();
  const std::size_t side = GENERATE(0, 1);
  const Operation linear = [&](std::vector<Tensor> x) {
    x[side] = hs::where(x[side] > 0.9, x[side], 0);
    return hs::linear(x[0], x[1], x[2]);
  };
  check_against_fp64(linear, {{275, 131}, {290, 131}, {290}}, device);
  check_against_fp64(linear, {{257, 128}, {590, 128}, {590}}, device);
  check_against_fp64(linear, {{128, 128}, {128, 128}, {128}}, device);
}

TEST_CASE("the zeros of a product hide no value that is not finite", "[device]") {
  FOR_EACH_DEVICE();
  const std::int64_t row = GENERATE(0, 70, 129);
  const auto with_one = [&](double everywhere, std::int64_t r, std::int64_t c, double value) {
    const Tensor is_there = hs::reshape(hs::arange(130 * 130, {.device = device}) == r * 130 + c, {130, 130});
    return hs::where(is_there, value, hs::full({130, 130}, everywhere, {.device = device}));
  };
  const auto count = [](const Tensor& flags) { return hs::sum(hs::cast(flags, hs::float32)).item(); };
  const Tensor dense = with_one(2, 1, 0, 3);
  const Tensor spoilt_column = hs::matmul(with_one(0, 5, 6, 1), dense * with_one(1, row, 77, inf));
  CHECK(count(spoilt_column != spoilt_column) == 130);
  CHECK(count(spoilt_column == 2) == 129);
  const Tensor spoilt_row = hs::matmul(with_one(0, 9, row, std::nan("")), dense);
  CHECK(count(spoilt_row != spoilt_row) == 130);
}

TEST_CASE("large attention, RMS norm and cross entropy match FP64", "[device]") {
  FOR_EACH_DEVICE();
  check_against_fp64(
      [](const auto& x) {
        return hs::scaled_dot_product_attention(x[0], x[1], x[2], {.dropout_p = 0.25, .is_causal = true});
      },
      {{2, 3, 70, 24}, {2, 3, 131, 24}, {2, 3, 131, 40}}, device);
  check_against_fp64([](const auto& x) { return hs::rms_norm(x[0], {1031}, {.weight = x[1]}); }, {{45, 1031}, {1031}},
                     device);
  check_against_fp64(
      [](const auto& x) {
        return hs::cross_entropy(x[0], hs::arange(64, {.device = x[0].device()}), {.reduction = hs::Reduction::none});
      },
      {{64, 1031}}, device);
}

TEST_CASE("one score that is NaN spoils its query's row of attention, and no other", "[device]") {
  FOR_EACH_DEVICE();
  const std::int64_t key = GENERATE(0, 17, 63, 69);
  const Tensor x = hs::ones({1, 1, 70, 8}, {.device = device});
  const Tensor is_there = hs::reshape(hs::arange(70 * 70, {.device = device}) == 70 + key, {70, 70});
  const Tensor bias = hs::where(is_there, std::nan(""), hs::zeros({70, 70}, {.device = device}));
  const Tensor y = hs::scaled_dot_product_attention(x, x, x, {.attn_mask = bias});
  const Tensor is_nan = hs::cast(y != y, hs::float32);
  CHECK(hs::sum(hs::select(is_nan, 2, 1)).item() == 8);
  CHECK(hs::sum(is_nan).item() == 8);
}

TEST_CASE("our CPU kernels give the same bits with any number of threads") {
  const int threads = hs::num_threads();
  const auto run = [](int count, const std::vector<hs::Shape>& shapes) {
    hs::set_num_threads(count);
    const Operation op = [](const auto& x) {
      return hs::sum(hs::exp(hs::max_pool2d(hs::batch_norm(hs::conv2d(x[0], x[1], {.padding = 1})), 2)), {0, 2});
    };
    return result_and_gradients(op, shapes, {}, hs::float32);
  };
  const std::vector<hs::Shape> ragged = {{9, 37, 20, 22}, {41, 37, 3, 3}};
  CHECK(relative_error(run(1, ragged), run(3, ragged)) == 0);
  // Two threads share out these filters' two parts, and three share out the tiles.
  const std::vector<hs::Shape> wide = {{64, 256, 4, 4}, {256, 256, 3, 3}};
  CHECK(relative_error(run(2, wide), run(3, wide)) == 0);
  hs::set_num_threads(threads);
}

TEST_CASE("exp, log and tanh give an element the same bits wherever it lies") {
  hs::manual_seed(0);
  const Tensor x = 4 * hs::rand({1000});
  const auto all = [](const Tensor& t) { return std::vector{hs::exp(t), hs::log(t), hs::tanh(t)}; };
  const std::int64_t start = GENERATE(1, 3, 7, 13, 63);
  std::vector<Tensor> expected = all(x);
  for (Tensor& y : expected) y = hs::slice(y, 0, start, 1000);
  CHECK(relative_error(all(hs::slice(x, 0, start, 1000)), expected) == 0);
}

TEST_CASE("N1: sums of FP16 values are not accumulated in FP16", "[device]") {
  FOR_EACH_DEVICE();
  CHECK(hs::sum(hs::ones({4096}, {.dtype = hs::float16, .device = device})).item() == 4096);
  CHECK(hs::mean(hs::ones({70000}, {.dtype = hs::float16, .device = device})).item() == 1);
  const Tensor ones = hs::ones({4096}, {.dtype = hs::bfloat16, .device = device});
  CHECK(hs::matmul(ones, ones).item() == 4096);
}

// With AMX, oneDNN reads past the end of a row whose depth is no multiple of 32.
TEST_CASE("an infinity stays in its row of a BF16 product, at any depth", "[device]") {
  FOR_EACH_DEVICE();
  const std::int64_t depth = GENERATE(2, 33, 50, 100);
  const Tensor a = hs::ones({48, depth}, {hs::bfloat16, device});
  hs::assign(hs::narrow(hs::flatten(a), 0, 5 * depth, 1), hs::full({}, inf, {.device = device}));
  Values expected(48, static_cast<double>(depth));
  expected[5] = inf;
  check_close(hs::select(hs::matmul(a, hs::ones({depth, 64}, {hs::bfloat16, device})), 1, 0), expected, 0);
}

TEST_CASE("padding a matrix's depth, as for AMX, changes no product") {
  const bool by_columns = GENERATE(false, true);
  const auto draw = [&](std::int64_t rows, std::int64_t columns) {
    const auto integers = [](const hs::Shape& shape) { return hs::randint(-3, 4, shape, {hs::bfloat16}); };
    return by_columns ? hs::transpose(integers({2, columns, rows}), 1, 2) : integers({2, rows, columns});
  };
  const Tensor a = draw(5, 33);
  const Tensor b = draw(33, 7);
  const auto padded = [](const Tensor& t, std::size_t dimension) {
    hs::Shape shape = t.shape();
    shape[dimension] = 64;
    const Tensor room = hs::full(shape, nan, {hs::bfloat16});
    const auto view = hs::kernels::cpu::padded_copy(hs::detail::view_of(t), dimension, 64, room.data());
    return hs::detail::alias(room, view.shape, view.strides);
  };
  check_close(hs::matmul(padded(a, 2), padded(b, 1)), hs::matmul(a, b), 0);
}

}  // namespace test
