// Lesson 11: a fused backward kernel hides the second derivative. With an argument, the derivative is made of ops.
#include <halfstep/halfstep.h>

#include <cmath>
#include <iostream>

namespace hs = halfstep;
using Tensors = std::vector<hs::Tensor>;

// SiLU is y = x s, where s = sigmoid(x), so dy/dx = s (1 + x (1 - s)). Each kernel makes one pass over memory.
hs::Tensor forward_kernel(const Tensors& inputs) {
  hs::Tensor y = hs::clone(hs::contiguous(inputs[0]));
  for (double& x : std::span(hs::data_ptr<double>(y), y.numel())) x /= 1 + std::exp(-x);
  return y;
}

Tensors backward_kernel(const Tensors& inputs, const hs::Tensor& /*y*/, const hs::Tensor& dy) {
  const std::vector<double> x = inputs[0].to_vector<double>();
  std::vector<double> dx = dy.to_vector<double>();
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double s = 1 / (1 + std::exp(-x[i]));
    dx[i] *= s * (1 + x[i] * (1 - s));
  }
  return {hs::tensor(dx, dy.shape(), {.dtype = hs::float64})};
}

Tensors backward_twin(const Tensors& x, const hs::Tensor& /*y*/, const hs::Tensor& dy) {
  const hs::Tensor s = hs::sigmoid(x[0]);
  return {dy * s * (1 + x[0] * (1 - s))};
}

int main(int argc, char** /*argv*/) try {
  const bool fixed = argc > 1;
  const hs::CustomOp fused(
      {.name = "my_silu", .forward = forward_kernel, .derivative = fixed ? backward_twin : backward_kernel});
  const hs::Tensor x = hs::randn({5}, {.dtype = hs::float64, .requires_grad = true});
  for (const int order : {1, 2}) {
    hs::gradcheck(fused, {x}, {.order = order});
    std::cout << "Derivative " << order << " agrees with finite differences\n";
  }
} catch (const hs::Error& error) {
  std::cout << error.what() << '\n';
  return 1;
}
