// Lesson 9: find where an overflow began.
#pragma once

#include "tiny.h"

// The tensor that is to blame for a loss that is not finite, or nullptr if the loss is finite. That tensor is not
// finite though all of its inputs are, and the trouble reaches the loss from it through tensors none of which is
// finite. It may be a leaf. If there are several, any will do. Use tiny::is_finite.
inline tiny::Tensor origin(const tiny::Tensor& loss) {
  if (is_finite(loss)) return nullptr;
  for (tiny::Tensor suspect = loss;;) {
    const auto bad = std::find_if_not(suspect->inputs.begin(), suspect->inputs.end(), tiny::is_finite);
    if (bad == suspect->inputs.end()) return suspect;
    suspect = *bad;
  }
}
