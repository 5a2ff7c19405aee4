// Ops that are only other ops in a row. They take their derivatives and their precision from those.
#pragma once

#include <cstdint>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// Zeros above a diagonal of each matrix, or below it. Diagonal 0 is the main one, and those above it count up.
Tensor tril(const Tensor& x, std::int64_t diagonal = 0);
Tensor triu(const Tensor& x, std::int64_t diagonal = 0);

/// Views of `size` positions each, of which the last may be short.
std::vector<Tensor> split(const Tensor& x, std::int64_t size, std::int64_t dim = 0);
/// Views of these sizes, which must add up to the dimension's.
std::vector<Tensor> split(const Tensor& x, const std::vector<std::int64_t>& sizes, std::int64_t dim = 0);
/// Up to `count` views of one size, of which the last may be short.
std::vector<Tensor> chunk(const Tensor& x, std::int64_t count, std::int64_t dim = 0);
/// A view of each position of `dim`, with that dimension removed.
std::vector<Tensor> unbind(const Tensor& x, std::int64_t dim = 0);

/// All of x again, so many times along each dimension. More numbers than x has dimensions add leading ones.
Tensor repeat(const Tensor& x, const Shape& times);
/// Each position of `dim` so many times in a row.
Tensor repeat_interleave(const Tensor& x, std::int64_t times, std::int64_t dim);

Tensor eye(std::int64_t size, const TensorOptions& options = {});
/// Evenly spaced, with both ends.
Tensor linspace(double start, double end, std::int64_t count, const TensorOptions& options = {});

}  // namespace halfstep
