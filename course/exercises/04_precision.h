// Lesson 4: put the roundings in the right places.
#pragma once

#include "tiny.h"

// a . b as a tensor core computes it: FP16 operands, an FP32 sum, and an FP16 result. The arguments are not yet
// rounded. Use tiny::round_to_fp16.
inline float dot_in_fp16(const std::vector<float>& a, const std::vector<float>& b) {
  // Your code goes here.
  return 0;
}

// The mean of the squares, as RMS norm needs it. It is called under autocast with an FP16 tensor. Its result must be
// FP32 and accurate whatever x holds, and its gradient must reach x.
inline tiny::Tensor mean_square(const tiny::Tensor& x) {
  // This is right in FP32. Mend it.
  return (1 / static_cast<float>(x->data.size())) * sum(x * x);
}
