// Lesson 1: a weight in 16 bits forgets small steps. With an argument, it is kept in FP32.
#include <halfstep/halfstep.h>

#include <iostream>

namespace hs = halfstep;

int main(int argc, char** /*argv*/) {
  const bool fixed = argc > 1;
  for (const hs::DType dtype : {hs::float16, hs::bfloat16}) {
    std::cout << "In " << dtype << ", 1e-8, 1.003 and 70000 are";
    for (const double value : hs::tensor({1e-8, 1.003, 70000}, {3}, {.dtype = dtype}).to_vector<double>()) {
      std::cout << ' ' << value;
    }
    std::cout << '\n';
  }

  hs::Tensor weight = hs::ones({}, {.dtype = fixed ? hs::float32 : hs::float16});
  for (int step = 0; step < 1000; ++step) weight = weight + 0.0004;
  std::cout << "1 plus a thousand steps of 0.0004 is " << weight.item() << '\n';
  return weight.item() > 1.39 ? 0 : 1;
}
