// Ops that choose elements. NaN counts as the largest value, and of equal ones the first is chosen.
#pragma once

#include <cstdint>

#include "halfstep/autograd/ops/reductions.h"

namespace halfstep {

/// The gradient of `values` goes to the chosen elements alone.
struct Chosen {
  Tensor values;
  Tensor indices;
};

// These pass NaN on, and choose its position. Without `dim` a position is in row-major order.
Tensor argmax(const Tensor& x);
Tensor argmin(const Tensor& x);
Tensor argmax(const Tensor& x, std::int64_t dim, const ReduceOptions& options = {});
Tensor argmin(const Tensor& x, std::int64_t dim, const ReduceOptions& options = {});
Chosen max(const Tensor& x, std::int64_t dim, const ReduceOptions& options = {});
Chosen min(const Tensor& x, std::int64_t dim, const ReduceOptions& options = {});

// As `amax` and `amin` of everything.
Tensor max(const Tensor& x);
Tensor min(const Tensor& x);

struct TopkOptions {
  std::int64_t dim = -1;
  bool largest = true;
};

/// Sorted, with the best first.
Chosen topk(const Tensor& x, std::int64_t k, const TopkOptions& options = {});

struct SortOptions {
  std::int64_t dim = -1;
  bool descending = false;
};

/// Equal values keep their order.
Chosen sort(const Tensor& x, const SortOptions& options = {});

struct MultinomialOptions {
  bool replacement = false;
};

/// Draws `count` positions along the last dimension, in proportion to their weights. It waits for the device, to check
/// those.
Tensor multinomial(const Tensor& weights, std::int64_t count, const MultinomialOptions& options = {});

}  // namespace halfstep
