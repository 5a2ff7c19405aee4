#include "halfstep/tests/support.h"

namespace test {
namespace {

int times_drawn(const std::string& drawing, const std::string& part) {
  int count = 0;
  for (std::size_t at = drawing.find(part); at != std::string::npos; at = drawing.find(part, at + 1)) ++count;
  return count;
}

}  // namespace

TEST_CASE("a drawing of the tape shows each node once, and counts shared memory once", "[autograd]") {
  const Tensor x = hs::ones({256}, {.requires_grad = true});
  const Tensor y = hs::exp(x);
  const Tensor loss = hs::sum(y * y);
  const std::string drawing = hs::draw_tape(loss);
  check_contains(drawing,
                 {"n0 [label=\"leaf: float32 (256)\"", "n1 [label=\"exp: float32 (256)\\nkeeps 1.0 KiB of float32\"",
                  "n0 -> n1\n", "n2 -> n3\n", "Kept for backward: 1.0 KiB"});
  CHECK(times_drawn(drawing, "[label=") == 4);
  CHECK(times_drawn(drawing, "n1 -> n2\n") == 2);
  CHECK(times_drawn(drawing, "shares 1.0 KiB") == 2);

  hs::backward(loss);
  check_contains(hs::draw_tape(loss), {"exp: float32 (256)\\nfreed", "Kept for backward: 0 B"});
  check_error([] { hs::draw_tape(hs::ones({2})); }, {"draw_tape", "not on the tape"});
  check_error([] { hs::draw_tape(Tensor()); }, {"draw_tape", "not on the tape"});
}

TEST_CASE("a drawing of the tape counts what the allocator holds, and no weight", "[autograd]") {
  const hs::nn::Linear first(64, 128);
  const hs::nn::Linear second(128, 64);
  const Tensor x = hs::randn({32, 64});
  check_contains(hs::draw_tape(second(first(x))), {"keeps a weight", "Kept for backward: 24.0 KiB"});

  const hs::amp::Autocast autocast(hs::float16);
  const std::int64_t before = hs::memory_stats().live_bytes;
  const Tensor loss = hs::sum(second(hs::tanh(first(x))));
  CHECK(hs::memory_stats().live_bytes - before == 12 * 1024 + 4);  // The loss itself has four bytes.
  check_contains(hs::draw_tape(loss), {"cast: float16 (128, 64)", "keeps 8.0 KiB of float16", "recomputes a tensor",
                                       "Kept for backward: 12.0 KiB"});

  const Tensor dropped = hs::checkpoint([&](const Tensor& in) { return hs::tanh(first(in)); }, x);
  const std::int64_t live = hs::memory_stats().live_bytes;
  check_contains(hs::draw_tape(dropped), {"tanh: float16 (32, 128)\\nrecomputes a tensor", "Kept for backward: 0 B"});
  CHECK(hs::memory_stats().live_bytes == live);
}

TEST_CASE("a drawing of the tape takes any op name, and any depth", "[autograd]") {
  const hs::CustomOp odd({.name = "a\"b\\N\n&lt;", .forward = [](const std::vector<Tensor>& x) { return 2 * x[0]; }});
  Tensor x = hs::ones({}, {.requires_grad = true});
  check_contains(hs::draw_tape(odd(x)), {R"([label="a\"b\\N &amp;lt;: float32 ())"});

  for (int i = 0; i < 100000; ++i) x = -x;
  check_contains(hs::draw_tape(x), {"n99999 -> n100000\n"});
}

}  // namespace test
