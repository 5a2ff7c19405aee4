// Python's square brackets.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "halfstep/autograd/ops/elementwise.h"

namespace halfstep {

/// Python's `start:end:step`, so `Slice{}` is `:`.
struct Slice {
  std::int64_t start = 0;
  std::int64_t end = INT64_MAX;
  std::int64_t step = 1;
};

/// Python's `...` and `None`.
enum class Marker : std::uint8_t { ellipsis, new_axis };
inline constexpr Marker ellipsis = Marker::ellipsis;
inline constexpr Marker new_axis = Marker::new_axis;

/// A tensor holds int64 positions, or is a boolean mask over as many dimensions as it has.
using Subscript = std::variant<std::int64_t, Slice, Marker, Tensor>;

/// `x[:, 1:5, ids]` is `index(x, {Slice{}, Slice{1, 5}, ids})`, by PyTorch's rules. With no tensor it gives a view.
Tensor index(const Tensor& x, const std::vector<Subscript>& subscripts);

struct IndexPutOptions {
  /// Adds the values. Otherwise, of several for one place, the last wins.
  bool accumulate = false;
};

/// A new tensor that is x after `x[subscripts] = values`, and has x's dtype. Gradients reach both.
Tensor index_put(const Tensor& x, const std::vector<Subscript>& subscripts, const Operand& values,
                 const IndexPutOptions& options = {});

// The size of these results depends on the data, as does that of `index` with a mask. So they wait for the device, and
// a step that has one cannot be captured as a graph.

/// (count, x.dim()): the position of each element that is not zero, in row-major order.
Tensor nonzero(const Tensor& x);
/// A vector. The boolean mask and x are broadcast together.
Tensor masked_select(const Tensor& x, const Tensor& mask);

}  // namespace halfstep
