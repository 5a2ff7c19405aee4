// Lesson 7: trade time for memory.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <vector>

// It stands for a large tensor. Its memory is freed with the last pointer to it.
using Activation = std::shared_ptr<const struct Tensor>;

// Layer i maps activation i to activation i + 1, and the last activation is the loss.
struct Network {
  int layers;
  std::function<Activation(int layer, const Activation& input)> forward;
  // From the gradient of a layer's result, that of its input.
  std::function<double(int layer, const Activation& input, double dy)> backward;
};

// The gradient of the loss for x. With n layers, at most 2 sqrt(n) + 4 activations may be alive at once, and no layer
// may run forward more than twice.
inline double gradient(const Network& network, const Activation& x) {
  // This is right, but keeps every activation. Mend it.
  std::vector<Activation> inputs = {x};
  for (int i = 0; i < network.layers; ++i) inputs.push_back(network.forward(i, inputs.back()));
  double dy = 1;
  for (int i = network.layers - 1; i >= 0; --i) dy = network.backward(i, inputs[i], dy);
  return dy;
}
