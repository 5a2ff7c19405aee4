// Ops that take int64 positions. One that is out of range throws: at once on the CPU, and from a GPU when the host next
// reads from it.
#pragma once

#include <cstdint>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// For dim 1 of a matrix, out[i][j] = x[i][index[i][j]]. `index` has x's rank, and is no larger in other dimensions.
Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index);

/// The positions of `dim` that the vector `index` lists.
Tensor index_select(const Tensor& x, std::int64_t dim, const Tensor& index);

/// ids: (...), weight: (V, D). The result is (..., D).
Tensor embedding(const Tensor& ids, const Tensor& weight);

}  // namespace halfstep
