#include "09_origin.h"

#include "expect.h"

void check(const std::string& what, const tiny::Tensor& loss, const tiny::Tensor& expected, const std::string& hint) {
  const auto name = [](const tiny::Tensor& x) { return x ? "the " + x->op : std::string("nullptr"); };
  const tiny::Tensor found = origin(loss);
  expect(found == expected, "For " + what + ", the answer is " + name(expected) + ", but origin gave " + name(found) +
                                (name(found) == name(expected) ? " of another place.\n" : ".\n") + hint);
}

int main() {
  tiny::autocast = true;
  const tiny::Tensor x = tiny::full(2, 2, 200);
  const tiny::Tensor small = tiny::full(2, 2, 0.001F);
  const tiny::Tensor mask = tiny::matrix(2, 2, tiny::DType::fp32, [](int i, int j) { return j > i ? -INFINITY : 0; });
  const tiny::Tensor attended = exp(matmul(x, small) + mask);
  const tiny::Tensor large = matmul(x, x);

  check("an overflowing matmul", sum(2 * large), large,
        "Step from the loss to an input that is not finite, and repeat.");
  check("infinity minus infinity", sum(large - large), large,
        "The NaN is only a symptom. Infinity is not finite either.");
  check("a finite loss", sum(attended), nullptr, "A mask's infinities have done no harm here.");
  const std::string harmless = "An infinity that turned finite again is innocent. Never step into a finite tensor.";
  check("a mask, then an overflow", sum(attended * large), large, harmless);
  check("an overflow, then a mask", sum(large * attended), large, harmless);
  const tiny::Tensor later = matmul(300 * tanh(large), x);
  check("an overflow that tanh hides, then another", sum(later), later, harmless);

  const tiny::Tensor weight = tiny::full(2, 2, 1e5F);
  const tiny::Tensor product = matmul(small, weight);
  check("a weight past 65504", sum(product), product->inputs[1], "The weight is finite in FP32, and its cast is not.");
  const tiny::Tensor data = tiny::full(2, 2, NAN);
  check("NaN in the data", sum(matmul(data, small)), data, "A leaf has no inputs, and can be the origin.");
}
