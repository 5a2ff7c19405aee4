// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011). Each output is a pure function
// of a key and a counter, so any thread of any device can compute any part of a sequence.
#pragma once

#include <cstdint>

#include "halfstep/core/half.h"

namespace halfstep::detail {

/// A position in one of a seed's 2^64 independent sequences.
struct Philox {
  struct Block {
    std::uint32_t words[4];
  };

  struct Shift {
    std::uint64_t stream = 0;
    std::uint64_t offset = 0;
  };

  static constexpr int rounds = 10;
  static constexpr std::uint32_t multiplier0 = 0xD2511F53;
  static constexpr std::uint32_t multiplier1 = 0xCD9E8D57;
  static constexpr std::uint32_t key_step0 = 0x9E3779B9;
  static constexpr std::uint32_t key_step1 = 0xBB67AE85;

  std::uint64_t seed = 0;
  std::uint64_t stream = 0;
  std::uint64_t offset = 0;
  /// In a GPU's graph: how far the position has moved since the graph was captured.
  const Shift* shift = nullptr;

  /// The 128 random bits that lie `index` blocks past the position.
  HALFSTEP_SHARED Block operator()(std::uint64_t index) const {
    Shift at{stream, offset + index};
#ifdef __CUDA_ARCH__
    if (shift != nullptr) at = {at.stream + shift->stream, at.offset + shift->offset};
#endif
    Block block{{low(at.offset), high(at.offset), low(at.stream), high(at.stream)}};
    std::uint32_t key0 = low(seed);
    std::uint32_t key1 = high(seed);
    for (int round = 0; round < rounds; ++round) {
      const std::uint64_t a = std::uint64_t{multiplier0} * block.words[0];
      const std::uint64_t b = std::uint64_t{multiplier1} * block.words[2];
      block = {{high(b) ^ block.words[1] ^ key0, low(b), high(a) ^ block.words[3] ^ key1, low(a)}};
      key0 += key_step0;
      key1 += key_step1;
    }
    return block;
  }

  HALFSTEP_SHARED static std::uint32_t low(std::uint64_t word) { return static_cast<std::uint32_t>(word); }
  HALFSTEP_SHARED static std::uint32_t high(std::uint64_t word) { return static_cast<std::uint32_t>(word >> 32); }
};

/// Reserves `blocks` of the calling thread's generator, which is stream 0, and returns where they start.
Philox draw_blocks(std::uint64_t blocks);

}  // namespace halfstep::detail
