// Lists of examples, for inference.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "halfstep/apps/train/train.h"

namespace halfstep::app {

using train::Examples;

inline Examples first_examples(std::int64_t count) {
  Examples examples(count);
  std::iota(examples.begin(), examples.end(), 0);
  return examples;
}

/// The longest first, so that a batch that is too large for the memory shows at once.
template <class LengthOf>
Examples by_length(Examples examples, const LengthOf& length_of) {
  std::ranges::stable_sort(examples, std::greater(), length_of);
  return examples;
}

/// Calls `use` on each run of up to `size` examples, or of fewer if memory runs out.
template <class Use>
void for_each_batch(const Examples& examples, std::int64_t size, const Use& use) {
  const std::int64_t fitted =
      train::in_batches(std::ssize(examples), size, [&](std::int64_t first, std::int64_t count) {
        train::check_interrupt();
        use(Examples(examples.begin() + first, examples.begin() + first + count));
      });
  static bool has_told = false;
  if (fitted < size && !std::exchange(has_told, true)) {
    train::say("Memory ran out, so examples are scored " + std::to_string(fitted) + " at a time.");
  }
}

}  // namespace halfstep::app
