#include "06_master.h"

#include "expect.h"

// Compares with AdamW in FP64, for gradients of about this size.
void check_steps(float start, float size, int steps, const std::string& hint) {
  AdamW optimizer(start);
  tiny::Random random;
  double w = start;
  double m = 0;
  double v = 0;
  for (int t = 1; t <= steps; ++t) {
    const float g = size * (0.5F + random.uniform());
    m = 0.9 * m + 0.1 * g;
    v = 0.999 * v + 0.001 * g * g;
    w -= 1e-4 * (m / (1 - std::pow(0.9, t)) / (std::sqrt(v / (1 - std::pow(0.999, t))) + 1e-8) + 0.1 * w);
    const float weight = optimizer.step(g);
    expect(weight == tiny::round_to_fp16(weight), "step should return an FP16 number, but gave " + text(weight) + ".");
    const double half_a_gap = std::max(0x1p-11, 0x1p-25 / std::abs(w));
    expect_near("From " + text(start) + ", the weight after step " + text(t), weight, w, 1.1 * half_a_gap, hint);
  }
}

int main() {
  check_steps(0, 1, 1, "Follow the formulas, with both corrections for m and v starting at 0. t starts at 1.");
  check_steps(1, 1, 300,
              "Each step is under half of FP16's gap, so keep an FP32 master. Weight decay acts on that too.");
  check_steps(0, 1, 300, "m, v and t all carry over from one step to the next.");
  check_steps(0, 1e-8F, 300, "These gradients are near 1e-8. Keep m and v in FP32, and add eps after the square root.");

  for (const float x : {1.0002F, 1.0007F, -1.0002F, 1000.1F, 1.9999F, -2.0003F, 1e-7F, -1e-8F, 0.5F, 0.0F}) {
    constexpr int draws = 1000;
    const double gap = std::ldexp(1, std::max(std::ilogb(x), -14) - 10);
    double mean = 0;
    for (int i = 0; i < draws; ++i) {
      const float y = round_stochastically(x, (static_cast<float>(i) + 0.5F) / draws);
      expect(y == tiny::round_to_fp16(y) && std::abs(y - x) < gap,
             text(y) + " is not an FP16 neighbour of " + text(x) + ".\nFind the gap as round_to_fp16 does.");
      mean += static_cast<double>(y) / draws;
    }
    expect(std::abs(mean - x) < 0.01 * gap,
           "round_stochastically turns " + text(x) + " into " + text(mean) +
               " on average.\nGo up with a probability of (x - below) / gap, where `below` is the neighbour under x.");
  }
}
