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

// These return a new tensor, with the wider of the two dtypes.

/// For dim 1 of a matrix: x with out[i][index[i][j]] = source[i][j]. Of several that choose one place, the last wins.
Tensor scatter(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source);
/// Likewise with +=, in a fixed order.
Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source);
/// x, with position i of the source's `dim` added to position index[i].
Tensor index_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source);

/// labels: (...). The result is int64, (..., classes).
Tensor one_hot(const Tensor& labels, std::int64_t classes);

namespace detail {

/// `index_select`, whose errors name `op`.
Tensor select_for(const char* op, const Tensor& x, std::int64_t dim, const Tensor& index);

}  // namespace detail
}  // namespace halfstep
