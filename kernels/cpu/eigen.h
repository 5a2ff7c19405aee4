// What Eigen does for us. It fixes its instruction set when it is compiled, so eigen.cpp is compiled once for each.
#pragma once

#include <cstdint>

#include "halfstep/kernels/cpu/parallel.h"

namespace halfstep::kernels::cpu {

template <class T>
struct Matrix {
  T* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;  ///< One of the two strides is 1.

  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

/// Each runs on the calling thread alone.
struct EigenRoutines {
  using VectorFunction = void (*)(float* out, const float* in, std::int64_t count);
  /// out += a b, where `out` is row-major.
  template <class T>
  using AddProduct = void (*)(const Matrix<T>& out, const Matrix<const T>& a, const Matrix<const T>& b);

  int major_version;
  int minor_version;
  VectorFunction exp;
  VectorFunction log;
  VectorFunction tanh;
  AddProduct<float> add_product_float;
  AddProduct<double> add_product_double;
};

extern const EigenRoutines eigen_portable;
extern const EigenRoutines eigen_avx2;
extern const EigenRoutines eigen_avx512;

const EigenRoutines& eigen();

/// out = a b, plus what `out` holds if `accumulate`, on all threads. `out` is row-major.
template <class T>
void eigen_matmul(const Matrix<T>& out, const Matrix<const T>& a, const Matrix<const T>& b, bool accumulate);

}  // namespace halfstep::kernels::cpu
