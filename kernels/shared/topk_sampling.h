// Choosing positions in each row of a dense matrix. An item is a row.
#pragma once

#include <cstdint>

#include "halfstep/core/element.h"

namespace halfstep::kernels {

/// The positions of a row's `count` best values, the best first. NaN is the largest, and of equals the earlier wins.
struct TopK {
  std::int64_t* out;
  const void* x;
  DType dtype;
  std::int64_t rows;
  std::int64_t width;
  std::int64_t count;
  bool largest;

  HALFSTEP_SHARED std::int64_t items() const { return rows; }

  // The result is built as a heap with the worst at its root, and then sorted by taking that away again and again.
  HALFSTEP_SHARED void operator()(std::int64_t row) const {
    std::int64_t* heap = out + row * count;
    for (std::int64_t i = count; i-- > 0;) sink(row, heap, count, i, i);
    for (std::int64_t next = count; next < width; ++next) {
      if (beats(row, next, heap[0])) sink(row, heap, count, 0, next);
    }
    for (std::int64_t size = count - 1; size > 0; --size) {
      const std::int64_t last = heap[size];
      heap[size] = heap[0];
      sink(row, heap, size, 0, last);
    }
  }

  HALFSTEP_SHARED bool beats(std::int64_t row, std::int64_t a, std::int64_t b) const {
    const int order = dtype == DType::int64 ? compare<std::int64_t>(row, a, b) : compare<double>(row, a, b);
    return order == 0 ? a < b : (order > 0) == largest;
  }

  template <class T>
  HALFSTEP_SHARED int compare(std::int64_t row, std::int64_t a, std::int64_t b) const {
    const T p = detail::load<T>(x, dtype, row * width + a);
    const T q = detail::load<T>(x, dtype, row * width + b);
    return (p > q || p != p ? 1 : 0) - (q > p || q != q ? 1 : 0);
  }

  /// Puts `position` at `hole`, or as far below it as it belongs.
  HALFSTEP_SHARED void sink(std::int64_t row, std::int64_t* heap, std::int64_t size, std::int64_t hole,
                            std::int64_t position) const {
    for (std::int64_t child = 2 * hole + 1; child < size; child = 2 * hole + 1) {
      if (child + 1 < size && beats(row, heap[child], heap[child + 1])) ++child;
      if (!beats(row, position, heap[child])) break;
      heap[hole] = heap[child];
      hole = child;
    }
    heap[hole] = position;
  }
};

/// For each of a row's `count` draws from [0, 1), the position in whose share of the total weight it falls.
struct Sample {
  std::int64_t* out;
  /// They are replaced by their running sums.
  double* weights;
  const double* draws;
  std::int64_t rows;
  std::int64_t width;
  std::int64_t count;

  HALFSTEP_SHARED std::int64_t items() const { return rows; }

  HALFSTEP_SHARED void operator()(std::int64_t row) const {
    double* sums = weights + row * width;
    for (std::int64_t i = 1; i < width; ++i) sums[i] += sums[i - 1];
    for (std::int64_t at = row * count; at < (row + 1) * count; ++at) {
      const double target = draws[at] * sums[width - 1];
      std::int64_t low = 0;
      for (std::int64_t high = width - 1; low < high;) {
        const std::int64_t middle = (low + high) / 2;
        if (sums[middle] > target) {
          high = middle;
        } else {
          low = middle + 1;
        }
      }
      out[at] = low;
    }
  }
};

}  // namespace halfstep::kernels
