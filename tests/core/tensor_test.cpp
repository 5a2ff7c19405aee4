#include <algorithm>
#include <cmath>
#include <sstream>
#include <thread>

#include "halfstep/core/element.h"
#include "halfstep/core/philox.h"
#include "halfstep/kernels/cpu/simd/random_words.h"
#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("N7: FP16 rounds to nearest, with ties to even and subnormals", "[device]") {
  FOR_EACH_DEVICE();
  // Repeated, so that both the vector and the scalar conversions see each value.
  Values values;
  Values expected;
  for (int i = 0; i < 5; ++i) {
    values.insert(values.end(), {65519, 65520, 0x1p-24, 0x1p-25, 0x1.8p-24, 2049, 2051, nan, -inf});
    expected.insert(expected.end(), {65504, inf, 0x1p-24, 0, 0x1p-23, 2048, 2052, nan, -inf});
  }
  check_close(hs::cast(hs::tensor(values, {45}, {.device = device}), hs::float16), expected, 0);
  check_close(hs::tensor(values, {45}, {.dtype = hs::float16, .device = device}), expected, 0);
  check_close(hs::cast(hs::tensor({257, 259, 3.4e38, 0x1p-133, nan}, {5}, {.device = device}), hs::bfloat16),
              {256, 260, inf, 0x1p-133, nan}, 0);
}

TEST_CASE("FP64 goes to 16 bits in one rounding", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor x = hs::tensor({2049 + 0x1p-30, 257 + 0x1p-30, 1e300}, {3}, {.dtype = hs::float64, .device = device});
  check_close(hs::cast(x, hs::float16), {2050, 257, inf}, 0);
  check_close(hs::cast(x, hs::bfloat16), {2048, 258, inf}, 0);
}

TEST_CASE("every FP16 value and every tie between neighbours converts by the format's definition") {
  using hs::detail::Half;
  const auto value_of = [](unsigned bits) {
    const int exponent = static_cast<int>(bits >> 10);
    return std::ldexp(static_cast<float>((bits & 1023) + (exponent > 0 ? 1024 : 0)), std::max(exponent, 1) - 25);
  };
  int wrong = 0;
  for (unsigned bits = 0; bits < 0x7c00; ++bits) {
    const float tie = (value_of(bits) + value_of(bits + 1)) / 2;
    const bool is_right =
        Half{static_cast<std::uint16_t>(bits)}.widen() == value_of(bits) &&
        Half::round(-value_of(bits)).bits == (bits | 0x8000) && Half::round(tie).bits == bits + bits % 2 &&
        Half::round(std::nextafter(tie, 0.0F)).bits == bits && Half::round(std::nextafter(tie, 1e9F)).bits == bits + 1;
    wrong += is_right ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("tensors take the documented dtypes") {
  CHECK(hs::tensor({1, 2}, {2}).dtype() == hs::float32);
  CHECK(hs::tensor(std::vector<float>{1, 2}, {2}).dtype() == hs::float32);
  CHECK(hs::tensor(std::vector<std::int64_t>{1LL << 60 | 1}, {}).to_vector<std::int64_t>()[0] == (1LL << 60 | 1));
  CHECK(hs::randint(3, {2}).dtype() == hs::int64);
  check_close(hs::arange(7, 0, -3), {7, 4, 1}, 0);
  const Tensor half = hs::ones({2}, {.dtype = hs::float16});
  CHECK((half * 0.1 + 1).dtype() == hs::float16);
  CHECK((half + hs::ones({})).dtype() == hs::float32);
  CHECK((half + hs::cast(half, hs::bfloat16)).dtype() == hs::float32);
  CHECK((half * hs::arange(2)).dtype() == hs::float16);
  CHECK((hs::arange(2) * 2).dtype() == hs::int64);
  check_close(hs::arange(2) / 2, {0, 0.5}, 0);
  CHECK(hs::zeros_like(half).dtype() == hs::float16);
}

TEST_CASE("copies of a handle and views share data; clones do not") {
  const Tensor x = hs::zeros({2, 3});
  const Tensor copy = hs::clone(x);
  hs::assign(hs::select(hs::transpose(x, 0, 1), 0, 1), hs::tensor({5, 6}, {2}));
  hs::assign(hs::narrow(hs::reshape(x, {6}), 0, 5, 1), hs::ones({}));
  check_close(x, {0, 5, 0, 0, 6, 1}, 0);
  CHECK(hs::sum(copy).item() == 0);

  std::vector<double> memory = {1, 2};
  const Tensor borrowed = hs::from_blob(memory.data(), {2});
  memory[0] = 3;
  hs::assign(borrowed, borrowed * 2);
  CHECK(memory == std::vector<double>{6, 4});
}

TEST_CASE("reshape agrees with a contiguous copy for every order of dimensions") {
  const Tensor x = hs::reshape(hs::arange(24), {2, 1, 3, 4});
  hs::Shape order = {0, 1, 2, 3};
  do {
    const Tensor view = hs::permute(x, order);
    for (const hs::Shape& shape : {hs::Shape{24}, {2, 12}, {6, 4}, {4, 1, 6}, {3, 2, 2, 2}, {8, 3}}) {
      check_close(hs::reshape(view, shape), view.to_vector<double>(), 0);
    }
  } while (std::next_permutation(order.begin(), order.end()));
}

TEST_CASE("printing shows values, shape, dtype and device") {
  const auto text = [](const Tensor& t) { return (std::ostringstream() << t).str(); };
  CHECK(text(hs::tensor({1, 2.5, 3, inf}, {2, 2})) ==
        "tensor([[1, 2.5],\n        [3, inf]], shape (2, 2), float32, cpu)");
  CHECK(text(hs::arange(2000)) == "tensor([0, 1, 2, ..., 1997, 1998, 1999], shape (2000), int64, cpu)");
  CHECK(text(hs::ones({}) > 0) == "tensor(true, shape (), boolean, cpu)");
  CHECK(text(Tensor()) == "tensor(undefined)");
}

TEST_CASE("Philox gives Random123's known answers") {
  const auto words = [](const hs::detail::Philox& philox) {
    const auto block = philox(0);
    return std::vector<std::uint32_t>(std::begin(block.words), std::end(block.words));
  };
  CHECK(words({}) == std::vector<std::uint32_t>{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(words({0x299f31d0a4093822, 0x0370734413198a2e, 0x85a308d3243f6a88}) ==
        std::vector<std::uint32_t>{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST_CASE("words drawn in bulk are Philox's, also where its counter carries") {
  const hs::detail::Philox philox{0x299f31d0a4093822, 0x8370734413198a2e, 0x85a308d3fffffff8};
  const std::int64_t count = GENERATE(0, 3, 4, 15);
  std::vector<std::uint32_t> expected;
  for (std::int64_t i = 0; i < count; ++i) {
    const auto block = philox(2 + i);
    expected.insert(expected.end(), std::begin(block.words), std::end(block.words));
  }
  std::vector<std::uint32_t> words(4 * count);
  hs::kernels::cpu::draw_words(words.data(), philox, 2, count);
  CHECK(words == expected);
}

TEST_CASE("random numbers depend on the seed alone, not on the device or the threads", "[device]") {
  FOR_EACH_DEVICE();
  const auto draw = [](hs::Device on) {
    hs::manual_seed(3);
    return hs::StateDict{{"uniform", hs::rand({20001}, {.device = on})},
                         {"normal", hs::randn({20001}, {.device = on})},
                         {"integers", hs::randint(-2, 5, {20001}, {.device = on})},
                         {"dropout", hs::dropout(hs::ones({20001}, {.device = on}), 0.3)},
                         {"low", hs::rand({20001}, {.dtype = hs::bfloat16, .device = on})}};
  };
  const hs::StateDict drawn = draw(device);
  const int threads = hs::num_threads();
  hs::set_num_threads(3);
  check_identical(drawn, draw(hs::Device::cpu()));
  hs::set_num_threads(threads);

  check_close(hs::mean(drawn.at("uniform")), {0.5}, 0.01);
  check_close(hs::mean(drawn.at("normal")), {0}, 0.03);
  check_close(hs::var(drawn.at("normal")), {1}, 0.04);
  check_close(hs::mean(drawn.at("dropout") == 0), {0.3}, 0.015);
  CHECK(hs::amin(drawn.at("integers")).item() == -2);
  CHECK(hs::amax(drawn.at("integers")).item() == 4);
  CHECK(hs::amax(drawn.at("low")).item() < 1);
}

TEST_CASE("each thread has its own generator, whose state can be put back") {
  hs::manual_seed(5);
  const hs::RngState state = hs::rng_state();
  std::thread([] { hs::rand({100}); }).join();
  CHECK(hs::rng_state() == state);
  const Tensor first = hs::rand({5});
  CHECK(hs::sum(hs::rand({5}) == first).item() == 0);
  hs::set_rng_state(state);
  check_close(hs::rand({5}), first, 0);
}

TEST_CASE("the allocator counts live and peak bytes, and gives its cache back", "[device]") {
  FOR_EACH_DEVICE();
  hs::empty_cache(device);
  hs::reset_peak_memory(device);
  const hs::MemoryStats before = hs::memory_stats(device);
  {
    const Tensor x = hs::zeros({1000}, {.dtype = hs::float16, .device = device});
    CHECK(hs::memory_stats(device).live_bytes == before.live_bytes + 2000);
  }
  hs::empty_cache(device);
  const hs::MemoryStats after = hs::memory_stats(device);
  CHECK(after.live_bytes == before.live_bytes);
  CHECK(after.peak_bytes == before.live_bytes + 2000);
  CHECK(after.reserved_bytes == before.reserved_bytes);
}

TEST_CASE("running out of memory is an error that says what to do", "[device]") {
  FOR_EACH_DEVICE();
  check_error([&] { hs::zeros({1 << 22, 1 << 22}, {.device = device}); },
              {"out of memory on " + to_string(device), "GiB more", "smaller batch"});
  check_error([&] { hs::zeros({1LL << 40, 1LL << 40}, {.device = device}); }, {"out of memory"});
  CHECK(hs::ones({}, {.device = device}).item() == 1);
}

TEST_CASE("a GPU that is not there is refused with the reason") {
  check_error([] { hs::Device::cuda(99); }, {"cuda:99"});
}

}  // namespace test
