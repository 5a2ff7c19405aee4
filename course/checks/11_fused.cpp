#include "11_fused.h"

#include "expect.h"

// The twin: three passes in FP64.
double plain_log_sum_exp(const std::vector<double>& x) {
  const double largest = *std::max_element(x.begin(), x.end());
  double total = 0;
  for (const double value : x) total += std::exp(value - largest);
  return largest + std::log(total);
}

void check(const std::vector<double>& x, int label, const std::string& hint) {
  const int count = static_cast<int>(x.size());
  std::vector<int> reads(count);
  const Logits read = [&](int i) {
    expect(++reads.at(i) == 1, "Logit " + text(i) + " was read twice. Read it into a variable, and make one pass.");
    return static_cast<float>(x[i]);
  };
  const float saved = log_sum_exp(read, count);
  expect_near("log_sum_exp of logits that start with " + text(x[0]), saved, plain_log_sum_exp(x), 1e-5, hint);

  for (const float dy : {1.0F, 1024.0F}) {
    reads.assign(count, 0);
    const std::vector<float> dx = cross_entropy_backward(read, count, label, saved, dy);
    expect(dx.size() == x.size(), "There should be a gradient for each logit.");
    for (int i = 0; i < count; ++i) {
      const auto loss_at = [&](double shift) {
        std::vector<double> moved = x;
        moved[i] += shift;
        return plain_log_sum_exp(moved) - moved[label];
      };
      const double expected = dy * (loss_at(1e-4) - loss_at(-1e-4)) / 2e-4;
      expect(std::abs(dx[i] - expected) <= 1e-3 * dy, "With dy = " + text(dy) + ", the gradient of logit " + text(i) +
                                                          " should be " + text(expected) + ", but is " + text(dx[i]) +
                                                          ".\nIt is dy times the softmax, less dy at the label.");
    }
  }
}

int main() {
  check({3, 2, 1}, 1, "Keep the largest logit so far, and the sum of exp(x - largest).");
  check({1, 2, 0, 4}, 0, "When the largest changes, multiply the sum so far by exp(old - new).");
  check({0, 1000, 1001, -5}, 1, "exp(1000) overflows. Subtract the largest logit so far.");
  check({-1000, -1001}, 0, "exp(-1000) is 0. The largest so far starts at -infinity, and not at 0.");
  check({-INFINITY, -INFINITY, 1, -INFINITY, 2}, 2, "-infinity minus -infinity is NaN. Skip a masked logit.");
}
