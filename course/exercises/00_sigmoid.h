// Lesson 0: add an op to tiny.h.
#pragma once

#include "tiny.h"

// y = 1 / (1 + exp(-x)), whose derivative is y (1 - y). It must be one op on the tape, named "sigmoid". It must keep
// the dtype of x, in its derivative too, and have a second derivative. `exp` and `tanh` in tiny.h show the way.
inline tiny::Tensor sigmoid(const tiny::Tensor& x) {
  // Your code goes here.
  return x;
}
