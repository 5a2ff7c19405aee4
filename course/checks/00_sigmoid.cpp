#include "00_sigmoid.h"

#include "expect.h"

int main() {
  for (const float value : {0.5F, -2.0F, 3.0F}) {
    const tiny::Tensor x = tiny::full(2, 3, value);
    const tiny::Tensor y = sigmoid(x);
    const double s = 1 / (1 + std::exp(-static_cast<double>(value)));
    expect_near("sigmoid(" + text(value) + ")", y->at(1, 2), s, 1e-5,
                "Call tiny::unary with a name, x, a function of one float, and a derivative.");
    expect(y->op == "sigmoid" && y->inputs == tiny::Tensors{x}, "It should be one op, named sigmoid, that reads x.");

    const tiny::Tensor first = tiny::grad(3 * y, {x})[0];
    expect_near("The derivative of 3 sigmoid(x)", first->at(1, 2), 3 * s * (1 - s), 1e-4,
                "By the chain rule, return dy times y (1 - y).");
    expect_near("Its second derivative", tiny::grad(first, {x})[0]->at(1, 2), 3 * s * (1 - s) * (1 - 2 * s), 1e-4,
                "Build the derivative from ops on y and dy. What is computed from raw floats is not on the tape.");
  }
  for (const float value : {-200.0F, 200.0F}) {
    expect_near("sigmoid(" + text(value) + ")", sigmoid(tiny::full(1, 1, value))->data[0], value > 0 ? 1 : 0, 0,
                "exp overflows here. 1 / infinity is harmless, but infinity / infinity is not.");
  }
  const tiny::Tensor one = tiny::full(1, 1, 1, tiny::DType::fp16);
  const tiny::Tensor y = sigmoid(one);
  expect(y->dtype == tiny::DType::fp16, "An FP16 input should give an FP16 result. tiny::unary sees to that.");
  // tiny::grad would cast the gradient back to FP16, and hide a wider one.
  expect(y->derivative(y->inputs, y, one)[0]->dtype == tiny::DType::fp16,
         "With FP16 y and dy, the derivative should be FP16, but is FP32.\n"
         "An op follows its widest input, and tiny::full is FP32 unless you give it y->dtype.");
}
