#include "halfstep/core/random.h"

#include <atomic>

#include "halfstep/core/capture.h"

namespace halfstep {
namespace {

thread_local RngState generator;
std::atomic<std::uint64_t> mask_stream = 0;

}  // namespace

void manual_seed(std::uint64_t seed) { generator = {.seed = seed}; }
RngState rng_state() { return generator; }
void set_rng_state(const RngState& state) { generator = state; }

std::uint64_t detail::dropout_stream() { return mask_stream; }
void detail::set_dropout_stream(std::uint64_t stream) { mask_stream = stream; }

const detail::LateValues*& detail::late_values() {
  thread_local const LateValues* values = nullptr;
  return values;
}

detail::Philox detail::draw_blocks(std::uint64_t blocks) {
  const Philox start{generator.seed, 0, generator.offset, late_values() != nullptr ? &late_values()->random : nullptr};
  generator.offset += blocks;
  return start;
}

}  // namespace halfstep
