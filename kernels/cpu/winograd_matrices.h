// The matrices of F(4, 3), from Toom-Cook multiplication: evaluate two polynomials at five points and at infinity,
// multiply the values, and interpolate.
#pragma once

namespace halfstep::kernels::cpu::winograd {

template <int Rows, int Columns>
struct Transform {
  static constexpr int rows = Rows;
  static constexpr int columns = Columns;

  constexpr Transform<Columns, Rows> transposed() const {
    Transform<Columns, Rows> result;
    for (int i = 0; i < Rows * Columns; ++i) result.at[i % Columns][i / Columns] = at[i / Columns][i % Columns];
    return result;
  }

  float at[Rows][Columns] = {};
};

/// These keep the matrices' entries near 1, and so give a fraction of the error of the textbook's 0, 1, -1, 2, -2.
inline constexpr double points[] = {0, 0.625, -0.625, 1.5, -1.5};

/// Row j holds the powers of point j. With `weighted` it is divided by that point's distances to the others.
template <int Terms>
constexpr Transform<6, Terms> evaluation(bool weighted) {
  Transform<6, Terms> matrix;
  for (int j = 0; j < 5; ++j) {
    double power = 1;
    for (int other = 0; weighted && other < 5; ++other) power /= other == j ? 1 : points[j] - points[other];
    for (int k = 0; k < Terms; ++k, power *= points[j]) matrix.at[j][k] = static_cast<float>(power);
  }
  matrix.at[5][Terms - 1] = 1;
  return matrix;
}

/// Row j holds the coefficients of the polynomial whose roots are all the points but point j.
constexpr Transform<6, 6> interpolation() {
  Transform<6, 6> matrix;
  for (int j = 0; j < 6; ++j) {
    double coefficients[6] = {1};
    for (int root = 0; root < 5; ++root) {
      for (int k = 5; root != j && k >= 0; --k) {
        coefficients[k] = (k > 0 ? coefficients[k - 1] : 0) - points[root] * coefficients[k];
      }
    }
    for (int k = 0; k < 6; ++k) matrix.at[j][k] = static_cast<float>(coefficients[k]);
  }
  return matrix;
}

inline constexpr auto a = evaluation<4>(false);
inline constexpr auto a_transposed = a.transposed();
inline constexpr auto g = evaluation<3>(true);
inline constexpr auto g_transposed = g.transposed();
inline constexpr auto b_transposed = interpolation();

}  // namespace halfstep::kernels::cpu::winograd
