// Lesson 4: put the roundings in the right places.
#pragma once

#include "tiny.h"

// a . b as a tensor core computes it: FP16 operands, an FP32 sum, and an FP16 result. The arguments are not yet
// rounded. Use tiny::round_to_fp16.
inline float dot_in_fp16(const std::vector<float>& a, const std::vector<float>& b) {
  float total = 0;
  for (std::size_t i = 0; i < a.size(); ++i) total += tiny::round_to_fp16(a[i]) * tiny::round_to_fp16(b[i]);
  return tiny::round_to_fp16(total);
}

// The mean of the squares, as RMS norm needs it. It is called under autocast with an FP16 tensor. Its result must be
// FP32 and accurate whatever x holds, and its gradient must reach x.
inline tiny::Tensor mean_square(const tiny::Tensor& x) {
  const tiny::Tensor wide = cast(x, tiny::DType::fp32);
  return (1 / static_cast<float>(x->data.size())) * sum(wide * wide);
}
