#include "04_precision.h"

#include "expect.h"

int main() {
  expect_near("(1, 2) . (3, 4)", dot_in_fp16({1, 2}, {3, 4}), 11, 0, "Add up the products in a float.");
  const std::vector<float> ones(5001, 1);
  expect_near("The dot product of 5001 ones", dot_in_fp16(ones, ones), 5000, 0,
              "Keep the running sum in FP32, and round it once, at the end.");
  expect_near("(1.0004, -1) . (1, 1)", dot_in_fp16({1.0004F, -1}, {1, 1}), 0, 0, "Round both operands first.");
  expect_near("(1, 1) . (1.0004, -1)", dot_in_fp16({1, 1}, {1.0004F, -1}), 0, 0, "Round both operands first.");
  expect_near("(300, 300) . (300, -299)", dot_in_fp16({300, 300}, {300, -299}), 300, 0,
              "A product is not rounded to FP16. It goes into the sum as it is.");

  tiny::autocast = true;
  for (const float value : {3.0F, 300.0F, 60000.0F, 0x1p-14F}) {
    const tiny::Tensor x =
        tiny::matrix(2, 4, tiny::DType::fp16, [&](int i, int) { return i == 0 ? value : -value / 2; });
    const tiny::Tensor y = mean_square(x);
    expect(y->dtype == tiny::DType::fp32 && y->data.size() == 1, "mean_square should give one FP32 number.");
    expect_near("The mean square of " + text(value) + " and " + text(-value / 2), y->data[0], 0.625 * value * value,
                1e-5, "The sum is FP32, but what is the dtype of the squares that it reads?");
    expect_near("Its gradient", tiny::grad(y, {x})[0]->data[0], value / 4, 1e-3,
                "Widen x with an op that goes on the tape. A new matrix is a leaf.");
  }
}
