// Lesson 3: walk the tape with no recursion.
#pragma once

#include "tiny.h"

// Every tensor that `loss` depends on through `inputs`, and `loss` itself, once each and in an order for the backward
// pass: a tensor comes after all that use it. The tape may be far deeper than the stack.
inline tiny::Tensors backward_order(const tiny::Tensor& loss) {
  std::map<tiny::Tensor, int> uses;
  tiny::Tensors found = {loss};
  for (std::size_t next = 0; next < found.size(); ++next) {
    for (const tiny::Tensor& input : found[next]->inputs) {
      if (++uses[input] == 1) found.push_back(input);
    }
  }

  tiny::Tensors order = {loss};
  for (std::size_t next = 0; next < order.size(); ++next) {
    for (const tiny::Tensor& input : order[next]->inputs) {
      if (--uses[input] == 0) order.push_back(input);
    }
  }
  return order;
}
