// Ops that are only other ops in a row. They take their derivatives and their precision from those, so each is a few
// lines here and nothing anywhere else.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/error.h"

namespace halfstep {

inline Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01) { return where(x > 0, x, negative_slope * x); }

/// Zeros above a diagonal of each matrix. Diagonal 0 is the main one, and those above it count up.
inline Tensor tril(const Tensor& x, std::int64_t diagonal = 0) {
  if (x.dim() < 2) throw Error("tril: needs matrices, got shape " + to_string(x.shape()));
  const Tensor rows = unsqueeze(arange(x.size(-2), {.device = x.device()}), 1);
  return where(arange(x.size(-1), {.device = x.device()}) <= rows + diagonal, x, zeros({}, {x.dtype(), x.device()}));
}

/// Views of `size` positions each, of which the last may be short.
inline std::vector<Tensor> split(const Tensor& x, std::int64_t size, std::int64_t dim = 0) {
  if (size <= 0) throw Error("split: the size must be above 0, got " + std::to_string(size));
  std::vector<Tensor> parts;
  for (std::int64_t at = 0; at == 0 || at < x.size(dim); at += size) parts.push_back(slice(x, dim, at, at + size));
  return parts;
}

/// Views of these sizes, which must add up to the dimension's.
inline std::vector<Tensor> split(const Tensor& x, const std::vector<std::int64_t>& sizes, std::int64_t dim = 0) {
  std::vector<Tensor> parts;
  std::int64_t at = 0;
  for (const std::int64_t size : sizes) parts.push_back(narrow(x, dim, std::exchange(at, at + size), size));
  if (at == x.size(dim)) return parts;
  throw Error("split: the sizes add up to " + std::to_string(at) + ", not to " + std::to_string(x.size(dim)));
}

/// A view of each position of `dim`, with that dimension removed.
inline std::vector<Tensor> unbind(const Tensor& x, std::int64_t dim = 0) {
  std::vector<Tensor> parts(x.size(dim));
  for (std::int64_t at = 0; at < x.size(dim); ++at) parts[at] = select(x, dim, at);
  return parts;
}

}  // namespace halfstep
