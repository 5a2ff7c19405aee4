// The order in which examples are met. It depends only on the seed and the epoch, so a run can pick it up anywhere.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace halfstep::app {

/// Positions among a set's examples.
using Examples = std::span<const std::int64_t>;
using Order = std::vector<std::int64_t>;
using LengthOf = std::function<std::int64_t(std::int64_t example)>;

Order plain_order(std::int64_t count);

/// Shuffled, with examples of like length together in each step of `window`, so that little is padding.
Order epoch_order(std::int64_t count, std::uint64_t seed, std::int64_t epoch, std::int64_t window,
                  const LengthOf& length_of);

/// The longest first, so that a batch that is too large for the memory fails at once.
Order by_length(Order examples, const LengthOf& length_of);

struct Split {
  Order train;
  Order validation;
};

/// Sets a seeded tenth aside. `name` is for messages.
Split hold_out(std::int64_t count, std::uint64_t seed, const std::string& name);

/// Calls `use` on each run of up to `size` examples.
template <class Use>
void for_each_batch(Examples examples, std::int64_t size, const Use& use) {
  for (std::size_t at = 0; at < examples.size(); at += size) {
    use(examples.subspan(at, std::min<std::size_t>(size, examples.size() - at)));
  }
}

}  // namespace halfstep::app
