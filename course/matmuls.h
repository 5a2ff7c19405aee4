// Lesson 10: four ways to add a b to c. All are row-major: a and c are (m, n), and b is (n, n).
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <ctime>
#include <functional>
#include <utility>
#include <vector>

namespace matmuls {

// Multiples of every tile's size, so that no loop needs an edge.
inline constexpr int m = 128;
inline constexpr int n = 1024;

inline void three_loops(const float* a, const float* b, float* c) {
  for (int i = 0; i < m; ++i) {
    for (int j = 0; j < n; ++j) {
      float total = 0;
      for (int k = 0; k < n; ++k) total += a[i * n + k] * b[k * n + j];
      c[i * n + j] += total;
    }
  }
}

// `__restrict` promises that c overlaps neither operand, which lets the compiler use vector instructions.
inline void along_rows(const float* a, const float* b, float* __restrict c) {
  for (int i = 0; i < m; ++i) {
    for (int k = 0; k < n; ++k) {
      for (int j = 0; j < n; ++j) c[i * n + j] += a[i * n + k] * b[k * n + j];
    }
  }
}

// A tile of b is copied to where it lies in one piece, and stays in the cache while every row of a meets it.
inline void cache_tiles(const float* a, const float* b, float* __restrict c) {
  constexpr int side = 64;
  float tile[side][side];
  for (int k0 = 0; k0 < n; k0 += side) {
    for (int j0 = 0; j0 < n; j0 += side) {
      for (int k = 0; k < side; ++k) std::memcpy(tile[k], &b[(k0 + k) * n + j0], sizeof tile[k]);
      for (int i = 0; i < m; ++i) {
        for (int k = 0; k < side; ++k) {
          for (int j = 0; j < side; ++j) c[i * n + j0 + j] += a[i * n + k0 + k] * tile[k][j];
        }
      }
    }
  }
}

// The sums for a small tile of c stay in registers, where each load of an operand serves several of them.
inline void register_tiles(const float* a, const float* b, float* __restrict c) {
  using Four [[gnu::vector_size(16)]] = float;  // One vector register.
  constexpr int rows = 4;
  constexpr int depth = 256;
  Four tile[depth][2];
  for (int k0 = 0; k0 < n; k0 += depth) {
    for (int j0 = 0; j0 < n; j0 += 8) {
      for (int k = 0; k < depth; ++k) std::memcpy(tile[k], &b[(k0 + k) * n + j0], sizeof tile[k]);
      for (int i0 = 0; i0 < m; i0 += rows) {
        Four sums[rows][2] = {};
        for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 4
          for (int i = 0; i < rows; ++i) {
            const float x = a[(i0 + i) * n + k0 + k];
            sums[i][0] += x * tile[k][0];
            sums[i][1] += x * tile[k][1];
          }
        }
        for (int i = 0; i < rows; ++i) {
          for (int j = 0; j < 8; ++j) c[(i0 + i) * n + j0 + j] += sums[i][j / 4][j % 4];
        }
      }
    }
  }
}

using Matmul = void (*)(const float*, const float*, float*);
inline constexpr std::array<std::pair<const char*, Matmul>, 4> all = {{{"three loops", three_loops},
                                                                       {"along rows", along_rows},
                                                                       {"cache tiles", cache_tiles},
                                                                       {"register tiles", register_tiles}}};

// The best of several tries, in seconds of this thread's own time, since other programs only ever add to it.
inline double best_seconds(int tries, const std::function<void()>& work) {
  const auto now = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  };
  double best = INFINITY;
  for (int attempt = 0; attempt < tries; ++attempt) {
    const double start = now();
    work();
    best = std::min(best, now() - start);
  }
  return best;
}

// A matmul takes m n^2 multiplications and as many additions.
inline double gflops(const std::function<void()>& matmul) { return 2e-9 * m * n * n / best_seconds(5, matmul); }

}  // namespace matmuls
