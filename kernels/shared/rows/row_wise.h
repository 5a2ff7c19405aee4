// Kernels that work on one row of a matrix at a time are written once, for a team: a CPU thread with its vectors, or a
// group of GPU threads. With T for the type of the arithmetic and f for a function of a place in the row, a team
// offers:
//
//   read(rows, row)        the row's values as T, by [place]
//   exp(f)                 e^f, by [place]
//   column(place)          which column that is. A GPU thread numbers only its own, if it holds them in registers.
//   sum(f), max(f)         over the row
//   write(rows, row, f)
//   add_down(rows, row, f) towards sums down the columns: a row of `rows` gets the sum of `rows_per_sum` rows
//   put(rows, row, value)  for a matrix of one column
#pragma once

#include <cstdint>

#include "halfstep/core/element.h"

namespace halfstep::kernels {

/// A dense matrix of any floating dtype.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::float32;
};

struct RowShape {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  /// Of the arithmetic: FP32 or FP64.
  DType compute = DType::float32;
  /// The back end chooses it.
  std::int64_t rows_per_sum = 1;
};

}  // namespace halfstep::kernels
