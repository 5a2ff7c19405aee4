// A check stops at the first thing that is wrong, and prints a hint for it.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>

inline std::string text(double value) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%.9g", value);
  return digits;
}

inline void expect(bool holds, const std::string& hint) {
  if (holds) return;
  std::puts(hint.c_str());
  std::exit(1);
}

// `tolerance` is relative. What is not finite must match exactly.
inline void expect_near(const std::string& what, double actual, double expected, double tolerance,
                        const std::string& hint) {
  if (actual == expected) return;
  expect(std::isfinite(expected) && std::abs(actual - expected) <= tolerance * std::abs(expected),
         what + " should be " + text(expected) + ", but is " + text(actual) + ".\n" + hint);
}

// It is shown only if the program goes on to crash or hang.
inline void hint_if_it_dies(const char* hint) { std::fprintf(stderr, "%s\n", hint); }
