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
  const int length = static_cast<int>(std::ceil(std::sqrt(network.layers)));
  std::vector<Activation> checkpoints;
  Activation current = x;
  for (int i = 0; i < network.layers; ++i) {
    if (i % length == 0) checkpoints.push_back(current);
    current = network.forward(i, current);
  }

  double dy = 1;
  for (; !checkpoints.empty(); checkpoints.pop_back()) {
    const int begin = length * static_cast<int>(checkpoints.size() - 1);
    const int end = std::min(begin + length, network.layers);
    std::vector<Activation> inputs = {checkpoints.back()};
    for (int i = begin; i + 1 < end; ++i) inputs.push_back(network.forward(i, inputs.back()));
    for (int i = end - 1; i >= begin; --i) dy = network.backward(i, inputs[i - begin], dy);
  }
  return dy;
}
