// Lesson 6: two ways to keep small steps.
#pragma once

#include "tiny.h"

// AdamW for one FP16 weight, by the lesson's formulas. Add whatever members you need.
class AdamW {
 public:
  explicit AdamW(float weight) : master_(weight) {}

  // Takes a step, and returns the new weight in FP16.
  float step(float gradient) {
    ++steps_;
    m_ = beta1 * m_ + (1 - beta1) * gradient;
    v_ = beta2 * v_ + (1 - beta2) * gradient * gradient;
    const float mean = m_ / (1 - std::pow(beta1, steps_));
    const float root = std::sqrt(v_ / (1 - std::pow(beta2, steps_)));
    master_ -= lr * (mean / (root + eps) + weight_decay * master_);
    return tiny::round_to_fp16(master_);
  }

  static constexpr float lr = 1e-4F;
  static constexpr float beta1 = 0.9F;
  static constexpr float beta2 = 0.999F;
  static constexpr float eps = 1e-8F;
  static constexpr float weight_decay = 0.1F;

 private:
  float master_;
  float m_ = 0;
  float v_ = 0;
  float steps_ = 0;
};

// One of the two FP16 numbers around x, so that for `u` uniform in [0, 1) the result is x on average. x is within
// FP16's range, and may be negative, subnormal or zero.
inline float round_stochastically(float x, float u) {
  const float gap = std::ldexp(1.0F, std::max(std::ilogb(x), -14) - 10);
  const float below = std::floor(x / gap) * gap;
  return u < (x - below) / gap ? below + gap : below;
}
