// Ops that rearrange elements. They return views of the same data where they can. A negative dimension or position
// counts from the end.
//
// Those that take `x` by value let go of it, so that `assign` can tell a view of a temporary, which nobody else sees.
#pragma once

#include <cstdint>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// One size may be -1, for whatever is left.
Tensor reshape(Tensor x, const Shape& shape);
Tensor flatten(Tensor x, std::int64_t start_dim = 0, std::int64_t end_dim = -1);
Tensor squeeze(Tensor x, std::int64_t dim);
Tensor unsqueeze(Tensor x, std::int64_t dim);

Tensor permute(Tensor x, const Shape& dims);
Tensor transpose(Tensor x, std::int64_t dim0, std::int64_t dim1);

/// Repeats dimensions of size 1 without copying. A size of -1 keeps a dimension as it is.
Tensor expand(const Tensor& x, const Shape& shape);

/// Python's `start:end:step` along `dim`. The bounds are clamped to the size.
Tensor slice(Tensor x, std::int64_t dim, std::int64_t start, std::int64_t end = INT64_MAX, std::int64_t step = 1);
Tensor narrow(Tensor x, std::int64_t dim, std::int64_t start, std::int64_t length);
/// Position `index` of `dim`, with that dimension removed.
Tensor select(Tensor x, std::int64_t dim, std::int64_t index);

Tensor cat(const std::vector<Tensor>& tensors, std::int64_t dim = 0);
Tensor stack(const std::vector<Tensor>& tensors, std::int64_t dim = 0);

namespace detail {

/// A vector, shaped to broadcast along dimension `dim` of a tensor that has `rank`.
Tensor laid_along(const Tensor& vector, std::size_t dim, std::size_t rank);

}  // namespace detail
}  // namespace halfstep
