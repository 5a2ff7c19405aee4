#include "01_rounding.h"

#include "expect.h"

// The number that a format means by these bits. For those of infinity, it gives the next power of two.
double decoded(Format format, int bits) {
  const int one = 1 << format.fraction_bits;
  const int bias = (1 << (format.exponent_bits - 1)) - 1;
  return std::ldexp(bits % one + (bits < one ? 0 : one), std::max(bits / one, 1) - bias - format.fraction_bits);
}

void check(Format format, double x, double expected, const char* hint) {
  for (const double sign : {1, -1}) {
    if (round_to(format, sign * x) == sign * expected) continue;
    expect_near("In {" + text(format.exponent_bits) + ", " + text(format.fraction_bits) + "}, " + text(sign * x),
                round_to(format, sign * x), sign * expected, 0, hint);
  }
}

int main() {
  for (const Format format : {Format{5, 10}, Format{8, 7}, Format{5, 2}, Format{3, 4}}) {
    const int infinity = ((1 << format.exponent_bits) - 1) << format.fraction_bits;
    check(format, 1.0001, 1, "Find the gap between the numbers around x, and round to a multiple of it.");
    for (int bits = infinity - 1; bits >= 0; --bits) {
      const double below = decoded(format, bits);
      const double gap = decoded(format, bits + 1) - below;
      const double above = bits + 1 == infinity ? INFINITY : below + gap;
      const char* hint = "From 2^e to 2^(e + 1), the gap is 2^(e - fraction_bits).";
      if (bits >> format.fraction_bits == 0) hint = "This is subnormal. The gap stops shrinking at e = 1 - bias.";
      if (bits + 1 == infinity) hint = "Round first. Then what has reached 2^(bias + 1) is infinite, with its sign.";
      check(format, below, below, hint);
      check(format, below + 0.49 * gap, below, hint);
      check(format, below + 0.51 * gap, above, hint);
      check(format, below + 0.5 * gap, bits % 2 == 0 ? below : above,
            "A tie goes to the even multiple of the gap. std::nearbyint does that, and std::round does not.");
    }
    check(format, INFINITY, INFINITY, "Infinity has no exponent to work with. Return it as it is.");
    expect(std::isnan(round_to(format, NAN)), "NaN should stay NaN.");
  }
}
