// Lesson 3: walk the tape with no recursion.
#pragma once

#include "tiny.h"

// Every tensor that `loss` depends on through `inputs`, and `loss` itself, once each and in an order for the backward
// pass: a tensor comes after all that use it. The tape may be far deeper than the stack.
inline tiny::Tensors backward_order(const tiny::Tensor& loss) {
  // Your code goes here.
  return {loss};
}
