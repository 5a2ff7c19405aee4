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
  // This is right, but slow. Mend it.
  for (int i = 0; i < c.rows; ++i) {
    for (int j = 0; j < c.cols; ++j) {
      for (int k = 0; k < a.cols; ++k) c.at(i, j) += a.at(i, k) * b.at(k, j);
    }
  }
}
