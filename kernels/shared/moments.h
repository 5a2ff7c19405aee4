// An optimizer's moments in 8 bits, for `.lean`.
//
// A float's bits, read as an integer, grow with its logarithm. Its exponent and the first three bits of its fraction
// are its level, and there are 8 levels to an octave. A block stores its largest magnitude, and for each element one of
// the levels up to that:
//
//   a mean          a sign and 127 levels   down to 2^-16 of the largest, then 0
//   a mean square   255 levels              down to 2^-32, and never 0 unless it is, since the step is divided by it
//
// Levels are about 9% apart, and a mean square moves by 0.1% in a step. Rounding to nearest would lose every such
// move, so a value rounds up as often as it lies towards the upper level.
#pragma once

#include <cstdint>

#include "halfstep/core/half.h"

namespace halfstep::kernels {

struct alignas(8) MomentBlock {
  static constexpr int size = 256;

  std::uint8_t codes[size];
  float largest;
  std::uint32_t unused;
};

template <bool Signed>
class MomentCode {
 public:
  HALFSTEP_SHARED explicit MomentCode(float largest) {
    const auto top = static_cast<int>(detail::bit_cast<std::uint32_t>(largest) >> shift) + 1;
    zero_ = top > levels ? top - levels : 0;
  }

  HALFSTEP_SHARED float decode(std::uint8_t code) const {
    const int level = code & levels;
    const std::uint32_t sign = Signed ? static_cast<std::uint32_t>(code & 0x80) << 24 : 0;
    return detail::bit_cast<float>(level == 0 ? 0 : sign | static_cast<std::uint32_t>(zero_ + level) << shift);
  }

  /// How it rounds follows from the element's place and the number of the update, so a resumed run has the same bits.
  /// Multiples of an irrational number fill the interval more evenly than random ones would.
  HALFSTEP_SHARED std::uint8_t encode(float value, std::uint32_t place, std::uint32_t update) const {
    const std::uint32_t dither = (place * 0xC13FA9A9U + update * (Signed ? 0x9E3779B9U : 0x6A09E667U)) >> (32 - shift);
    const auto bits = detail::bit_cast<std::uint32_t>(value);
    const int level = static_cast<int>(((bits & 0x7fffffffU) + dither) >> shift) - zero_;
    const int least = !Signed && bits != 0 ? 1 : 0;
    return static_cast<std::uint8_t>((level > least ? level : least) | (Signed ? bits >> 24 & 0x80 : 0));
  }

 private:
  static constexpr int shift = 20;
  static constexpr int levels = Signed ? 127 : 255;

  int zero_;
};

using MeanCode = MomentCode<true>;
using SquareCode = MomentCode<false>;

}  // namespace halfstep::kernels
