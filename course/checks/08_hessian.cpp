#include "08_hessian.h"

#include "expect.h"

int main() {
  tiny::Random random;
  const tiny::Tensor x = random.uniform(6, 3);
  const tiny::Tensor w = tiny::matrix(3, 1, tiny::DType::fp32, [&](int, int) { return random.uniform() / 1024; });
  const tiny::Tensor z = random.signs(3, 1);
  // The loss is size |x w|^2 / 2, so H = size x^T x.
  const tiny::Tensor h = matmul(transpose(x), x);
  const auto loss_of = [&](float size, bool in_fp16) {
    tiny::autocast = in_fp16;
    const tiny::Tensor y = cast(matmul(x, w), tiny::DType::fp32);
    tiny::autocast = false;
    return size / 2 * sum(y * y);
  };
  const auto check = [&](float size, bool in_fp16, float loss_scale, float probe_scale, const char* hint) {
    const tiny::Tensor hz = hessian_times(loss_of(size, in_fp16), w, z, loss_scale, probe_scale);
    expect(hz->rows == 3 && hz->cols == 1, "Hz should have the shape of w.");
    for (int i = 0; i < 3; ++i) {
      expect_near("At scales " + text(loss_scale) + " and " + text(probe_scale) + ", an element of Hz", hz->data[i],
                  size * matmul(h, z)->data[i], 0.01, hint);
    }
  };
  check(1, false, 1, 1, "Take the gradient g, and then the gradient of sum(g * z).");
  check(1, false, 8, 64, "Divide each pass's result by that pass's scale.");
  check(0x1p-30F, true, 0x1p30F, 0x1p30F,
        "In FP16, each scale must be multiplied in before its pass.\n"
        "And g must be divided by the loss scale before the second pass, not at the end.");
  check(0x1p-10F, true, 0x1p16F, 0x1p10F, "Unscale g before the second pass, or the scales multiply and overflow.");
  check(1, true, 0x1p20F, 0x1p10F, "Here g is small and H is not. The second pass needs probe_scale.");

  // With the same signs, the estimate is known exactly.
  tiny::Random same = random;
  const tiny::Tensor estimate = hessian_diagonal(loss_of(1, false), w, 20, random);
  expect(estimate->rows == 3 && estimate->cols == 1, "The diagonal should have the shape of w.");
  std::vector<double> expected(3);
  for (int probe = 0; probe < 20; ++probe) {
    const tiny::Tensor signs = same.signs(3, 1);
    for (int i = 0; i < 3; ++i) expected[i] += signs->data[i] * matmul(h, signs)->data[i] / 20;
  }
  for (int i = 0; i < 3; ++i) {
    expect_near("An element of the estimated diagonal", estimate->data[i], expected[i], 1e-4,
                "Average z * Hz, with a new z = random.signs(w->rows, w->cols) for each probe.");
  }
}
