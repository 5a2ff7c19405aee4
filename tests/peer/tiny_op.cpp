// Prints the microseconds that an op on a tiny tensor takes, forward and backward, for speed.py.
#include <halfstep/halfstep.h>

#include <algorithm>
#include <chrono>
#include <iostream>

namespace hs = halfstep;

int main() {
  constexpr int pairs = 500;
  const hs::Tensor w = hs::ones({4}, {.requires_grad = true});
  std::vector<double> times;
  for (int round = 0; round < 101; ++round) {
    const auto start = std::chrono::steady_clock::now();
    {
      hs::Tensor x = w;
      for (int i = 0; i < pairs; ++i) x = hs::relu(x * w);
      hs::backward(hs::sum(x));
    }
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  std::cout << times[times.size() / 2] / (2 * pairs) << '\n';
}
