// Random bits in bulk, for dropout and for probes.
#pragma once

#include <cstdint>

#include "halfstep/core/philox.h"

namespace halfstep::kernels::cpu {

/// Writes the words of `count` Philox blocks, from block `first` on.
void draw_words(std::uint32_t* words, const detail::Philox& philox, std::int64_t first, std::int64_t count);

}  // namespace halfstep::kernels::cpu
