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
  // Your code goes here.
  return 0;
}

// The loss is log_sum_exp(x) - x[label], and `saved` is that log_sum_exp. Given the loss's own gradient dy, return the
// gradient of each logit, again in one pass.
inline std::vector<float> cross_entropy_backward(const Logits& x, int count, int label, float saved, float dy) {
  std::vector<float> dx(count);
  // Your code goes here.
  return dx;
}
