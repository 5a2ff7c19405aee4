// Lesson 0: in FP16 the network stops learning. With an argument, the loss is scaled.
#include <cstdio>

#include "../tiny.h"

int main(int argc, char** /*argv*/) {
  const bool fixed = argc > 1;
  const std::vector<float> fp32 = tiny::train(/*in_fp16=*/false, 1, 300);
  const std::vector<float> fp16 = tiny::train(/*in_fp16=*/true, fixed ? 65536 : 1, 300);
  std::printf("step  loss in FP32  loss in FP16\n");
  for (const int step : {0, 30, 100, 299}) std::printf("%4d  %12.1e  %12.1e\n", step, fp32[step], fp16[step]);
  const bool keeps_up = fp16.back() < 2 * fp32.back();
  std::puts(keeps_up ? "FP16 keeps up with FP32" : "FP16 has fallen behind");
  return keeps_up ? 0 : 1;
}
