#include "10_tiles.h"

#include <vector>

#include "expect.h"

// It starts with the line that was used last.
std::vector<int> cache;
int misses = 0;
int misses_in_b = 0;

void touch(int address) {
  auto line = std::find(cache.begin(), cache.end(), address / 8);
  if (line == cache.end()) {
    ++misses;
    if (cache.size() < 64) cache.push_back(0);
    line = cache.end() - 1;
    *line = address / 8;
  }
  std::copy_backward(cache.begin(), line, line + 1);
  cache[0] = address / 8;
}

// Returns the cache misses of a correct (m, k) by (k, n) product.
int misses_of(const std::function<void(const Matrix&, const Matrix&, const Matrix&)>& matmul, int m, int k, int n) {
  std::vector<float> memory(m * k + k * n + m * n);
  for (std::size_t i = 0; i < memory.size(); ++i) memory[i] = static_cast<float>(i * i % 13) - 6;
  const std::vector<float> before = memory;
  const int b = m * k;
  const int c = b + k * n;
  const auto matrix_at = [&](int start, int rows, int cols) {
    return Matrix{rows, cols, [&memory, b, start, rows, cols](int i, int j) -> float& {
                    if (i < 0 || i >= rows || j < 0 || j >= cols) {
                      expect(false, "(" + text(i) + ", " + text(j) + ") is outside a matrix of (" + text(rows) + ", " +
                                        text(cols) + "). A tile at the edge is smaller.");
                    }
                    const int earlier = misses;
                    touch(start + i * cols + j);
                    if (start == b) misses_in_b += misses - earlier;
                    return memory[start + i * cols + j];
                  }};
  };
  cache.clear();
  misses = misses_in_b = 0;
  matmul(matrix_at(0, m, k), matrix_at(b, k, n), matrix_at(c, m, n));

  for (int i = 0; i < m * n; ++i) {
    float expected = before[c + i];
    for (int d = 0; d < k; ++d) expected += before[i / n * k + d] * before[b + d * n + i % n];
    expect_near("An element of c", memory[c + i], expected, 0,
                "Add to what c holds, and leave out no tile at the edge.");
  }
  return misses;
}

void three_loops(const Matrix& a, const Matrix& b, const Matrix& c) {
  for (int i = 0; i < c.rows; ++i) {
    for (int j = 0; j < c.cols; ++j) {
      for (int k = 0; k < a.cols; ++k) c.at(i, j) += a.at(i, k) * b.at(k, j);
    }
  }
}

int main() {
  misses_of(multiply, 1, 1, 1);
  misses_of(multiply, 19, 37, 23);
  const int allowed = misses_of(three_loops, 32, 80, 64) / 16;
  const int made = misses_of(multiply, 32, 80, 64);
  const char* const hint =
      2 * misses_in_b > made
          ? "Most are in b. Take every row of a through one tile of b before the next. If you do, make the tile "
            "smaller.\n"
            "Count lines, not floats: there are 64, each row of a tile takes all that it touches, and a and c need "
            "some."
          : "Most are in a and c, which are fetched again for each tile of b. A small tile fails too, so make it "
            "larger.\n"
            "Count lines, not floats: there are 64, and a side that is a multiple of 8 wastes no part of one.";
  expect(made <= allowed, "For (32, 80) times (80, 64) there were " + text(made) + " misses, and " + text(allowed) +
                              " are allowed.\n" + hint);
}
