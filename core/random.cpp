#include "halfstep/core/random.h"

#include "halfstep/core/philox.h"

namespace halfstep {
namespace {

thread_local RngState generator;

}  // namespace

void manual_seed(std::uint64_t seed) { generator = {.seed = seed}; }
RngState rng_state() { return generator; }
void set_rng_state(const RngState& state) { generator = state; }

detail::Philox detail::draw_blocks(std::uint64_t blocks) {
  const Philox start{.seed = generator.seed, .offset = generator.offset};
  generator.offset += blocks;
  return start;
}

}  // namespace halfstep
