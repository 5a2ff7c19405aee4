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

/// The longest first, so that a batch that is too large for the memory fails at once.
template <class LengthOf>
Examples by_length(Examples examples, const LengthOf& length_of) {
  std::ranges::stable_sort(examples, std::greater(), length_of);
  return examples;
}

/// Calls `use` on each run of up to `size` examples.
template <class Use>
void for_each_batch(const Examples& examples, std::int64_t size, const Use& use) {
  for (std::int64_t at = 0; at < std::ssize(examples); at += size) {
    train::check_interrupt();
    use(Examples(examples.begin() + at, examples.begin() + std::min(at + size, std::ssize(examples))));
  }
}

}  // namespace halfstep::app
