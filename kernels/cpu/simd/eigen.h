// What Eigen does for us. It fixes its instruction set when it is compiled, so eigen.cpp is compiled once for each.
#pragma once

#include <cmath>
#include <cstdint>

#include "halfstep/kernels/cpu/parallel.h"

namespace halfstep::kernels::cpu {

/// Each runs on the calling thread alone.
struct EigenRoutines {
  using VectorFunction = void (*)(float* out, const float* in, std::int64_t count);

  int major_version;
  int minor_version;
  VectorFunction exp;
  VectorFunction log;
  VectorFunction tanh;
  VectorFunction sin;
  VectorFunction cos;
  VectorFunction expm1;
  VectorFunction log1p;
};

extern const EigenRoutines eigen_portable;
extern const EigenRoutines eigen_avx2;
extern const EigenRoutines eigen_avx512;

const EigenRoutines& eigen();

inline void exponentiate(float* values, std::int64_t count) { eigen().exp(values, values, count); }

inline void exponentiate(double* values, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) values[i] = std::exp(values[i]);
}

}  // namespace halfstep::kernels::cpu
