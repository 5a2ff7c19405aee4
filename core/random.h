// Each thread has its own generator, which serves every device. The main thread's starts at seed 0. Another thread's
// seed follows from the latest `manual_seed`, and from how many threads have begun to draw since.
#pragma once

#include <cstdint>

namespace halfstep {

struct RngState {
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;

  friend bool operator==(const RngState&, const RngState&) = default;
};

void manual_seed(std::uint64_t seed);
RngState rng_state();
void set_rng_state(const RngState& state);

namespace detail {

/// The Philox stream of this process's dropout masks. Ranks draw all else alike, such as weights and the data's order.
std::uint64_t dropout_stream();
void set_dropout_stream(std::uint64_t stream);

/// Puts the generator back as it found it.
class RngGuard {
 public:
  [[nodiscard]] RngGuard() = default;
  RngGuard(const RngGuard&) = delete;
  RngGuard& operator=(const RngGuard&) = delete;
  ~RngGuard() { set_rng_state(saved_); }

 private:
  RngState saved_ = rng_state();
};

}  // namespace detail
}  // namespace halfstep
