// The two 16-bit formats and their rounding: to nearest, ties to even, with subnormals, as on a GPU.
//
//          sign  exponent  fraction   largest   smallest
//   FP16   1     5         10         65504     2^-24
//   BF16   1     8         7          3.4e38    2^-133
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Marks code that the CPU and the GPU both run.
#ifdef __CUDACC__
#define HALFSTEP_SHARED __host__ __device__ inline
#else
#define HALFSTEP_SHARED inline
#endif

namespace halfstep::detail {

template <class To, class From>
HALFSTEP_SHARED To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Half {
  std::uint16_t bits;

  HALFSTEP_SHARED static Half round(float value) {
#ifdef __CUDA_ARCH__
    Half result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
#else
    const auto word = bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = word & 0x7fffffffU;
    // Floats near 0.5 are 2^-24 apart, as FP16's subnormals are, so this addition does their rounding.
    const std::uint32_t subnormal = bit_cast<std::uint32_t>(std::fabs(value) + 0.5F) - bit_cast<std::uint32_t>(0.5F);
    const std::uint32_t normal = (magnitude - ((127U - 15U) << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
    std::uint32_t rounded = std::fabs(value) < 0x1p-14F ? subnormal : normal;
    if (std::fabs(value) >= 65520.0F) rounded = 0x7c00U;
    if (magnitude > 0x7f800000U) rounded = 0x7e00U;
    return {static_cast<std::uint16_t>(rounded | (word >> 16 & 0x8000U))};
#endif
  }

  HALFSTEP_SHARED float widen() const {
#ifdef __CUDA_ARCH__
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
    return result;
#else
    const std::uint32_t magnitude = bits & 0x7fffU;
    std::uint32_t word = (magnitude << 13) + ((127U - 15U) << 23);
    if (magnitude < 0x0400U) word = bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    if (magnitude >= 0x7c00U) word |= 0x7f800000U;
    return bit_cast<float>(word | (bits & 0x8000U) << 16);
#endif
  }
};

struct BFloat16 {
  std::uint16_t bits;

  HALFSTEP_SHARED static BFloat16 round(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    BFloat16 result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
#else
    const auto word = bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = (word + 0x7fffU + (word >> 16 & 1U)) >> 16;
    return {static_cast<std::uint16_t>((word & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded)};
#endif
  }

  HALFSTEP_SHARED float widen() const { return bit_cast<float>(static_cast<std::uint32_t>(bits) << 16); }
};

/// Truncates to FP32 and sets the last bit if anything was lost, so that a further rounding to 16 bits gives what
/// one direct rounding would.
HALFSTEP_SHARED float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  const std::uint32_t overshot = std::fabs(static_cast<double>(nearest)) > std::fabs(value) ? 1 : 0;
  return bit_cast<float>((bit_cast<std::uint32_t>(nearest) - overshot) | 1U);
}

}  // namespace halfstep::detail
