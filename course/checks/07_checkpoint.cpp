#include "07_checkpoint.h"

#include "expect.h"

int alive = 0;
int most_alive = 0;

struct Tensor {
  explicit Tensor(double value) : value(value) { most_alive = std::max(most_alive, ++alive); }
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;
  ~Tensor() { --alive; }

  double value;
};

int main() {
  for (const int layers : {100, 1, 2, 7, 400, 1009}) {
    std::vector<int> runs(layers);
    const auto forward = [&](int i, const Activation& x) -> Activation {
      expect(i >= 0 && i < layers,
             "There is no layer " + text(i) + " of " + text(layers) + ". The last run may be short.");
      expect(++runs[i] <= 2, "Layer " + text(i) + " ran forward three times. Recompute each run of layers only once.");
      return std::make_shared<Tensor>(x->value + 0.01 * std::sin(x->value + i));
    };
    const auto backward = [](int i, const Activation& x, double dy) {
      return dy * (1 + 0.01 * std::cos(x->value + i));
    };

    double expected = 1;
    Activation x = std::make_shared<Tensor>(0.5);
    for (int i = 0; i < layers; x = forward(i++, x)) expected = backward(i, x, expected);
    x = std::make_shared<Tensor>(0.5);
    runs.assign(layers, 0);
    most_alive = alive;

    expect_near("With " + text(layers) + " layers, the gradient", gradient({layers, forward, backward}, x), expected,
                1e-10, "Each layer's backward runs once, on the input of that layer. The last run may be short.");
    expect(
        most_alive <= 2 * std::sqrt(layers) + 4,
        "With " + text(layers) + " layers, " + text(most_alive) +
            " activations were alive at once.\nKeep one in every sqrt(n), and recompute one run of layers at a time.");
  }
}
