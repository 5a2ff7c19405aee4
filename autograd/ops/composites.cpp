#include "halfstep/autograd/ops/composites.h"

#include <algorithm>
#include <utility>

#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/check.h"

namespace halfstep {

using namespace detail;

namespace {

Tensor triangle(const char* op, decltype(&le) keeps, const Tensor& x, std::int64_t diagonal) {
  require(x.dim() >= 2, "{}: needs matrices, got shape {}", op, x.shape());
  const TensorOptions here{.device = x.device()};
  return where(keeps(arange(x.size(-1), here), unsqueeze(arange(x.size(-2), here), 1) + diagonal), x,
               zeros({}, {x.dtype(), x.device()}));
}

/// Gives `dim` a neighbour of size `times`, before it or after it, and joins the two.
Tensor repeat_along(const Tensor& x, std::int64_t times, std::int64_t dim, std::int64_t place) {
  if (times == 1) return x;
  Shape shape = x.shape();
  shape.insert(place, times);
  return flatten(expand(unsqueeze(x, place), shape), dim, dim + 1);
}

/// A view that repeats its elements would refuse writes.
Tensor as_new(const Tensor& result, const Tensor& x) {
  return result.impl().storage == x.impl().storage ? clone(result) : result;
}

Tensor made_as(const Tensor& values, const TensorOptions& options) {
  return cast(values, options.dtype.value_or(float32)).set_requires_grad(options.requires_grad);
}

}  // namespace

Tensor tril(const Tensor& x, std::int64_t diagonal) { return triangle("tril", le, x, diagonal); }
Tensor triu(const Tensor& x, std::int64_t diagonal) { return triangle("triu", ge, x, diagonal); }

std::vector<Tensor> split(const Tensor& x, std::int64_t size, std::int64_t dim) {
  require(size > 0, "split: the size must be above 0, got {}", size);
  std::vector<Tensor> parts;
  for (std::int64_t at = 0; at == 0 || at < x.size(dim); at += size) parts.push_back(slice(x, dim, at, at + size));
  return parts;
}

std::vector<Tensor> split(const Tensor& x, const std::vector<std::int64_t>& sizes, std::int64_t dim) {
  std::vector<Tensor> parts;
  std::int64_t at = 0;
  for (const std::int64_t size : sizes) parts.push_back(narrow(x, dim, std::exchange(at, at + size), size));
  require(at == x.size(dim), "split: the sizes add up to {}, not to {}", at, x.size(dim));
  return parts;
}

std::vector<Tensor> chunk(const Tensor& x, std::int64_t count, std::int64_t dim) {
  require(count > 0, "chunk: the count must be above 0, got {}", count);
  return x.size(dim) == 0 ? std::vector(count, x) : split(x, (x.size(dim) + count - 1) / count, dim);
}

std::vector<Tensor> unbind(const Tensor& x, std::int64_t dim) {
  std::vector<Tensor> parts(x.size(dim));
  for (std::int64_t at = 0; at < x.size(dim); ++at) parts[at] = select(x, dim, at);
  return parts;
}

Tensor repeat(const Tensor& x, const Shape& times) {
  require(std::ssize(times) >= x.dim() && std::ranges::all_of(times, [](std::int64_t n) { return n >= 0; }),
          "repeat: shape {} needs a count of 0 or more for each dimension, got {}", x.shape(), times);
  Tensor y = x;
  while (y.dim() < std::ssize(times)) y = unsqueeze(y, 0);
  for (std::int64_t dim = y.dim() - 1; dim >= 0; --dim) y = repeat_along(y, times[dim], dim, dim);
  return as_new(contiguous(y), x);
}

Tensor repeat_interleave(const Tensor& x, std::int64_t times, std::int64_t dim) {
  require(times >= 0, "repeat_interleave: the count must be 0 or more, got {}", times);
  const auto d = static_cast<std::int64_t>(wrap_dim("repeat_interleave", dim, x.shape()));
  return as_new(repeat_along(x, times, d, d + 1), x);
}

Tensor eye(std::int64_t size, const TensorOptions& options) {
  require(size >= 0, "eye: the size must be 0 or more, got {}", size);
  const Tensor numbers = arange(size, {.device = options.device});
  return made_as(unsqueeze(numbers, 1) == numbers, options);
}

// Going from the nearer end gives each end exactly.
Tensor linspace(double start, double end, std::int64_t count, const TensorOptions& options) {
  require(count >= 0, "linspace: the count must be 0 or more, got {}", count);
  const Tensor i = arange(count, {float64, options.device});
  const double step = (end - start) / static_cast<double>(std::max<std::int64_t>(count - 1, 1));
  return made_as(where(2 * i < count, start + i * step, end - (count - 1 - i) * step), options);
}

}  // namespace halfstep
