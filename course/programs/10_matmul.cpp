// Lesson 10: three loops leave the processor waiting for memory. With an argument, they are reordered and tiled.
#include <halfstep/halfstep.h>

#include <cstdio>

#include "../matmuls.h"

namespace hs = halfstep;

int main(int argc, char** /*argv*/) {
  const bool fixed = argc > 1;
  using matmuls::m;
  using matmuls::n;
  hs::set_num_threads(1);
  const hs::Tensor a = hs::randn({m, n});
  const hs::Tensor b = hs::randn({n, n});
  const hs::Tensor expected = hs::matmul(a, b);

  std::vector<double> speeds;
  for (const auto& version : std::span(matmuls::all).first(fixed ? matmuls::all.size() : 1)) {
    hs::Tensor c;
    speeds.push_back(matmuls::gflops([&] {
      c = hs::zeros({m, n});
      version.second(hs::data_ptr<const float>(a), hs::data_ptr<const float>(b), hs::data_ptr<float>(c));
    }));
    if (const double error = (hs::norm(c - expected) / hs::norm(expected)).item(); !(error < 1e-5)) {
      std::printf("%s is wrong, by %g of the result\n", version.first, error);
      return 2;
    }
    std::printf("%-15s %6.1f GFLOP/s\n", version.first, speeds.back());
  }
  std::printf("%-15s %6.1f GFLOP/s\n", "halfstep", matmuls::gflops([&] { hs::matmul(a, b); }));
  return speeds.back() > 2 * speeds.front() ? 0 : 1;
}
