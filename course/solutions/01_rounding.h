// Lesson 1: round to any floating format.
#pragma once

#include <algorithm>
#include <cmath>

// FP16 is {5, 10}, BF16 is {8, 7}, and the 8-bit format E5M2 is {5, 2}.
struct Format {
  int exponent_bits;
  int fraction_bits;
};

// The nearest number of the format, with ties to even. The format has subnormals, infinities and NaN, as FP16 has.
inline double round_to(Format format, double x) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int bias = (1 << (format.exponent_bits - 1)) - 1;
  const int exponent = std::max(std::ilogb(x), 1 - bias);
  const double gap = std::ldexp(1.0, exponent - format.fraction_bits);
  const double rounded = std::nearbyint(x / gap) * gap;
  return std::abs(rounded) >= std::ldexp(1.0, bias + 1) ? std::copysign(INFINITY, x) : rounded;
}
