// Lesson 11: a fused cross entropy.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

// Reads logit i from memory. A logit may be large, or -infinity where a mask hides it. At least one is finite.
using Logits = std::function<float(int i)>;

// log(sum(exp(x))), in one pass: read each logit once, and store none.
inline float log_sum_exp(const Logits& x, int count) {
  float largest = -INFINITY;
  float total = 0;
  for (int i = 0; i < count; ++i) {
    const float value = x(i);
    if (value == -INFINITY) continue;
    const float next = std::max(largest, value);
    total = total * std::exp(largest - next) + std::exp(value - next);
    largest = next;
  }
  return largest + std::log(total);
}

// The loss is log_sum_exp(x) - x[label], and `saved` is that log_sum_exp. Given the loss's own gradient dy, return the
// gradient of each logit, again in one pass.
inline std::vector<float> cross_entropy_backward(const Logits& x, int count, int label, float saved, float dy) {
  std::vector<float> dx(count);
  for (int i = 0; i < count; ++i) dx[i] = dy * (std::exp(x(i) - saved) - (i == label ? 1.0F : 0.0F));
  return dx;
}
