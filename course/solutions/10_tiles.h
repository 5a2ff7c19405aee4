// Lesson 10: a matmul that stays in the cache.
#pragma once

#include <algorithm>
#include <functional>

// A row-major matrix. Its element (i, j) is `at(i, j)`, and each call goes through a simulated cache, which holds 64
// lines of 8 floats and drops the line that was used longest ago.
struct Matrix {
  int rows;
  int cols;
  std::function<float&(int i, int j)> at;
};

// Adds a b to c, for any sizes, with at most a sixteenth of the cache misses of three loops. Use no array of your own:
// the simulated cache would not see it.
inline void multiply(const Matrix& a, const Matrix& b, const Matrix& c) {
  constexpr int side = 16;
  for (int k0 = 0; k0 < a.cols; k0 += side) {
    for (int j0 = 0; j0 < c.cols; j0 += side) {
      for (int i = 0; i < c.rows; ++i) {
        for (int k = k0; k < std::min(k0 + side, a.cols); ++k) {
          for (int j = j0; j < std::min(j0 + side, c.cols); ++j) c.at(i, j) += a.at(i, k) * b.at(k, j);
        }
      }
    }
  }
}
