// Lesson 6: two ways to keep small steps.
#pragma once

#include "tiny.h"

// AdamW for one FP16 weight, by the lesson's formulas. Add whatever members you need.
class AdamW {
 public:
  explicit AdamW(float weight) : weight_(weight) {}

  // Takes a step, and returns the new weight in FP16.
  float step(float gradient) {
    // Your code goes here.
    return weight_;
  }

  static constexpr float lr = 1e-4F;
  static constexpr float beta1 = 0.9F;
  static constexpr float beta2 = 0.999F;
  static constexpr float eps = 1e-8F;
  static constexpr float weight_decay = 0.1F;

 private:
  float weight_;
};

// One of the two FP16 numbers around x, so that for `u` uniform in [0, 1) the result is x on average. x is within
// FP16's range, and may be negative, subnormal or zero.
inline float round_stochastically(float x, float u) {
  // Your code goes here.
  return tiny::round_to_fp16(x);
}
