#include "halfstep/core/random.h"

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <optional>

#include "halfstep/core/capture.h"

namespace halfstep {
namespace {

std::mutex seeding;
std::uint64_t latest_seed = 0;
std::uint64_t threads_seeded = 0;
thread_local std::optional<RngState> own_generator;
std::atomic<std::uint64_t> mask_stream = 0;

RngState& generator() {
  if (own_generator) return *own_generator;
  const std::scoped_lock lock(seeding);
  // Philox's streams are independent for any two keys. These lie far from the small seeds that people choose.
  const bool is_main = gettid() == getpid();
  return own_generator.emplace(RngState{.seed = is_main ? 0 : latest_seed + ++threads_seeded * 0x9E3779B97F4A7C15});
}

}  // namespace

void manual_seed(std::uint64_t seed) {
  const std::scoped_lock lock(seeding);
  own_generator = {.seed = seed};
  latest_seed = seed;
  threads_seeded = 0;
}

RngState rng_state() { return generator(); }
void set_rng_state(const RngState& state) { own_generator = state; }

std::uint64_t detail::dropout_stream() { return mask_stream; }
void detail::set_dropout_stream(std::uint64_t stream) { mask_stream = stream; }

const detail::GraphInputs*& detail::graph_inputs() {
  thread_local const GraphInputs* values = nullptr;
  return values;
}

detail::Philox detail::draw_blocks(std::uint64_t blocks) {
  RngState& state = generator();
  const Philox start{state.seed, 0, state.offset, graph_inputs() != nullptr ? &graph_inputs()->random : nullptr};
  state.offset += blocks;
  return start;
}

}  // namespace halfstep
