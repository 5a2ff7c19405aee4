// Intel's matrix unit, AMX, has eight tile registers of 16 rows of 64 bytes. Its one product is
//
//   c[i][j] += a[i][2k] b[k][2j] + a[i][2k + 1] b[k][2j + 1],  for k from 0 to 15
//
// with FP32 in c and BF16 in a and b. A kernel is written for either class below, so that any machine can test it.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "halfstep/core/half.h"

namespace halfstep::kernels::cpu::amx {

/// Each word is an FP32 value, or two of BF16.
struct alignas(64) Tile {
  std::uint32_t words[16][16];
};

class PlainTiles {
 public:
  template <int To>
  void load(const void* from, std::int64_t row_bytes = 64) {
    for (int i = 0; i < 16; ++i) std::memcpy(tiles_[To].words[i], static_cast<const char*>(from) + i * row_bytes, 64);
  }

  template <int From>
  void store(void* to, std::int64_t row_bytes) const {
    for (int i = 0; i < 16; ++i) std::memcpy(static_cast<char*>(to) + i * row_bytes, tiles_[From].words[i], 64);
  }

  template <int C, int A, int B>
  void multiply_add() {
    const auto first = [](std::uint32_t pair) { return detail::bit_cast<float>(pair << 16); };
    const auto second = [](std::uint32_t pair) { return detail::bit_cast<float>(pair & 0xffff0000U); };
    for (int i = 0; i < 16; ++i) {
      for (int k = 0; k < 16; ++k) {
        for (int j = 0; j < 16; ++j) {
          const std::uint32_t a = tiles_[A].words[i][k];
          const std::uint32_t b = tiles_[B].words[k][j];
          std::uint32_t& c = tiles_[C].words[i][j];
          c = detail::bit_cast<std::uint32_t>(detail::bit_cast<float>(c) + first(a) * first(b) + second(a) * second(b));
        }
      }
    }
  }

 private:
  std::array<Tile, 8> tiles_{};
};

#ifdef __x86_64__
/// The calling thread's registers. oneDNN gives them other shapes, so they are set up for each use.
class RealTiles {
 public:
  RealTiles() {
    struct alignas(64) {
      std::uint8_t palette = 1;
      std::uint8_t reserved[15] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } const shapes;
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  RealTiles(const RealTiles&) = delete;
  RealTiles& operator=(const RealTiles&) = delete;
  ~RealTiles() { asm volatile("tilerelease"); }

  template <int To>
  void load(const void* from, std::int64_t row_bytes = 64) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(To) : "memory");
  }

  template <int From>
  void store(void* to, std::int64_t row_bytes) const {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(row_bytes), "i"(From) : "memory");
  }

  template <int C, int A, int B>
  void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  }
};
#else
using RealTiles = PlainTiles;
#endif

}  // namespace halfstep::kernels::cpu::amx
