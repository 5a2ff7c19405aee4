#include "05_scaler.h"

#include "expect.h"

// Runs a pass whose true gradients are these.
bool pass(LossScaler& scaler, float loss, std::vector<float>& gradients) {
  for (float& g : gradients) g *= scaler.scale;
  return scaler.finish_pass(loss, gradients);
}

int main() {
  LossScaler scaler{.scale = 1024, .growth_interval = 3, .max_norm = 2};
  const auto clean = [&](double scale_after, const char* hint) {
    std::vector<float> g = {0.3F, -0.4F};
    expect(pass(scaler, 1, g), "A step with a finite loss and finite gradients should be applied.");
    expect_near("A gradient whose norm is within max_norm", g[1], -0.4, 1e-5,
                "Divide by the scale that the pass used: before you clip, and before the scale grows.");
    expect_near("After a clean step, the scale", scaler.scale, scale_after, 0, hint);
  };
  const auto skipped = [&](float loss, std::vector<float> g, double scale_after, const char* hint) {
    expect(!pass(scaler, loss, g), "A step with NaN or infinity, in its loss or in any gradient, should be skipped.");
    expect_near("After a skipped step, the scale", scaler.scale, scale_after, 0, hint);
  };
  for (const double scale : {1024, 1024, 2048, 2048, 2048, 4096, 4096, 4096}) {
    clean(scale, "It doubles after every `growth_interval` clean steps, which is 3 here.");
  }
  skipped(1, {0, -INFINITY, INFINITY}, 2048, "An overflow halves it, once.");
  for (const double scale : {2048, 2048, 4096}) clean(scale, "A skipped step starts the count of clean ones again.");
  skipped(1, {NAN, 0}, 2048, "NaN counts as an overflow, since infinity minus infinity is NaN.");
  clean(2048, "A skipped step starts the count of clean ones again.");
  skipped(INFINITY, {NAN, NAN}, 2048, "The loss was not finite, which is no fault of the scale.");
  skipped(NAN, {0, 0}, 2048, "The loss was not finite, which is no fault of the scale.");
  for (const double scale : {2048, 2048, 4096}) clean(scale, "A loss that is not finite starts the count again too.");

  std::vector<float> large = {3, -4};
  pass(scaler, 1, large);
  expect_near("With max_norm 2, the first of (3, -4)", large[0], 1.2, 1e-5, "Multiply all by max_norm / norm.");
  expect_near("With max_norm 2, the second of (3, -4)", large[1], -1.6, 1e-5, "Multiply all by max_norm / norm.");
  std::vector<float> zeros = {0, 0};
  pass(scaler, 1, zeros);
  expect_near("A gradient of 0", zeros[0], 0, 0, "Do not divide by a norm of 0.");
}
