// Lesson 1: FP16 cannot count past 2048. With an argument, the count is kept in FP32.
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

  hs::Tensor count = hs::zeros({}, {.dtype = fixed ? hs::float32 : hs::float16});
  for (int i = 0; i < 10000; ++i) count = count + 1;
  std::cout << "Ten thousand ones add up to " << hs::cast(count, hs::float16).item() << '\n';
  return count.item() == 10000 ? 0 : 1;
}
