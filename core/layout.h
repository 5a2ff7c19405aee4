// How a shape lies in memory. Strides count elements. An order lists dimensions from outermost to innermost.
#pragma once

#include <optional>

#include "halfstep/core/shape.h"

namespace halfstep::detail {

/// Strides that pack `shape` without gaps, in `order`.
Shape strides_in_order(const Shape& shape, const Shape& order);
Shape contiguous_strides(const Shape& shape);

/// (N, C, H, W) lies as N, H, W, C, and likewise at any rank from two.
Shape channels_last_strides(const Shape& shape);

Shape memory_order(const Shape& shape, const Shape& strides);

/// Whether two sets of strides place every element alike. The stride of a dimension of size 1 means nothing.
bool same_layout(const Shape& shape, const Shape& a, const Shape& b);

/// Whether the elements fill a range of memory exactly once, in any order of dimensions.
bool is_dense(const Shape& shape, const Shape& strides);

/// Whether a zero stride makes several elements share one place.
bool repeats_elements(const Shape& shape, const Shape& strides);

/// The shape that both stretch to by NumPy's rules, if there is one.
std::optional<Shape> broadcast(const Shape& a, const Shape& b);
Shape broadcast_strides(const Shape& shape, const Shape& strides, const Shape& target);

}  // namespace halfstep::detail
