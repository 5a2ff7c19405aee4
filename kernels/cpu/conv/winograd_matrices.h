// The matrices of F(Side, 3), from Toom-Cook multiplication: evaluate two polynomials at Side + 1 points and at
// infinity, multiply the values, and interpolate.
#pragma once

#include <array>

namespace halfstep::kernels::cpu::winograd {

/// A matrix, with butterflies before or after it. A butterfly turns two neighbours into their sum and their difference.
template <int Rows, int Columns>
struct Transform {
  static constexpr int rows = Rows;
  static constexpr int columns = Columns;

  constexpr Transform<Columns, Rows> transposed() const {
    Transform<Columns, Rows> result{.butterflies_before = butterflies_after, .butterflies_after = butterflies_before};
    for (int i = 0; i < Rows * Columns; ++i) result.at[i % Columns][i / Columns] = at[i / Columns][i % Columns];
    return result;
  }

  /// The same transform for half the work, since the rows of the points p and -p differ only in every other sign.
  constexpr Transform with_butterflies() const {
    Transform result = *this;
    result.butterflies_after = (Rows - 1) / 2;
    for (int i = 0; i < 2 * result.butterflies_after; i += 2) {
      for (int j = 0; j < Columns; ++j) {
        result.at[i][j] = (at[i][j] + at[i + 1][j]) / 2;
        result.at[i + 1][j] = (at[i][j] - at[i + 1][j]) / 2;
      }
    }
    return result;
  }

  int butterflies_before = 0;
  int butterflies_after = 0;
  float at[Rows][Columns] = {};
};

/// These keep the matrices' entries near 1, and so give a fraction of the error of the textbook's 0, 1, -1, 2, -2.
template <int Side>
inline constexpr std::array<double, Side + 1> points = {0.625, -0.625, 1.5, -1.5, 0};
template <>
inline constexpr std::array points<7> = {0.25, -0.25, 0.6875, -0.6875, 1.125, -1.125, 2.1875, -2.1875};
template <>
inline constexpr std::array points<8> = {0.4375, -0.4375, 0.8125, -0.8125, 1.25, -1.25, 2.375, -2.375, 0.0};

/// Row j holds the powers of point j. With `weighted` it is divided by that point's distances to the others.
template <int Side, int Terms>
constexpr Transform<Side + 2, Terms> evaluation(bool weighted) {
  constexpr auto p = points<Side>;
  Transform<Side + 2, Terms> matrix;
  for (int j = 0; j <= Side; ++j) {
    double power = 1;
    for (int other = 0; weighted && other <= Side; ++other) power /= other == j ? 1 : p[j] - p[other];
    for (int k = 0; k < Terms; ++k, power *= p[j]) matrix.at[j][k] = static_cast<float>(power);
  }
  matrix.at[Side + 1][Terms - 1] = 1;
  return matrix.with_butterflies();
}

/// Row j holds the coefficients of the polynomial whose roots are all the points but point j.
template <int Side>
constexpr Transform<Side + 2, Side + 2> interpolation() {
  Transform<Side + 2, Side + 2> matrix;
  for (int j = 0; j < matrix.rows; ++j) {
    double coefficients[matrix.columns] = {1};
    for (int root = 0; root <= Side; ++root) {
      for (int k = Side + 1; root != j && k >= 0; --k) {
        coefficients[k] = (k > 0 ? coefficients[k - 1] : 0) - points<Side>[root] * coefficients[k];
      }
    }
    for (int k = 0; k < matrix.columns; ++k) matrix.at[j][k] = static_cast<float>(coefficients[k]);
  }
  return matrix.with_butterflies();
}

template <int Side>
inline constexpr auto a = evaluation<Side, Side>(false);
template <int Side>
inline constexpr auto a_transposed = a<Side>.transposed();
template <int Side>
inline constexpr auto g = evaluation<Side, 3>(true);
template <int Side>
inline constexpr auto g_transposed = g<Side>.transposed();
template <int Side>
inline constexpr auto b_transposed = interpolation<Side>();

}  // namespace halfstep::kernels::cpu::winograd
