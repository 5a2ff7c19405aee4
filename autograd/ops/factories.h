// New tensors. The random ones give the same numbers on every device and with any number of threads.
#pragma once

#include <cstdint>
#include <type_traits>

#include "halfstep/core/tensor.h"

namespace halfstep {

namespace detail {

/// Refuses a number that an integer dtype would wrap or saturate.
void require_in_range(const char* op, double value, DType dtype);

Tensor arange_of_reals(double start, double end, double step, const TensorOptions& options);

template <class... Numbers>
concept AnyReal = (std::is_arithmetic_v<Numbers> && ...) && (std::is_floating_point_v<Numbers> || ...);

}  // namespace detail

Tensor zeros(const Shape& shape, const TensorOptions& options = {});
Tensor ones(const Shape& shape, const TensorOptions& options = {});
Tensor full(const Shape& shape, double value, const TensorOptions& options = {});

/// Uniform in [0, 1).
Tensor rand(const Shape& shape, const TensorOptions& options = {});
Tensor randn(const Shape& shape, const TensorOptions& options = {});

// These give int64 by default, and leave `high` and `end` out.
Tensor randint(std::int64_t high, const Shape& shape, const TensorOptions& options = {});
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const TensorOptions& options = {});
Tensor randperm(std::int64_t count, const TensorOptions& options = {});
Tensor arange(std::int64_t end, const TensorOptions& options = {});
Tensor arange(std::int64_t start, std::int64_t end, const TensorOptions& options = {});
Tensor arange(std::int64_t start, std::int64_t end, std::int64_t step, const TensorOptions& options = {});

// With a floating argument, `arange` gives float32 by default.
template <detail::AnyReal End>
Tensor arange(End end, const TensorOptions& options = {}) {
  return detail::arange_of_reals(0, end, 1, options);
}
template <class Start, detail::AnyReal<Start> End>
Tensor arange(Start start, End end, const TensorOptions& options = {}) {
  return detail::arange_of_reals(start, end, 1, options);
}
template <class Start, class End, detail::AnyReal<Start, End> Step>
Tensor arange(Start start, End end, Step step, const TensorOptions& options = {}) {
  return detail::arange_of_reals(start, end, step, options);
}

Tensor zeros_like(const Tensor& model, const TensorOptions& options = {});
Tensor ones_like(const Tensor& model, const TensorOptions& options = {});
Tensor full_like(const Tensor& model, double value, const TensorOptions& options = {});
Tensor rand_like(const Tensor& model, const TensorOptions& options = {});
Tensor randn_like(const Tensor& model, const TensorOptions& options = {});
Tensor randint_like(const Tensor& model, std::int64_t high, const TensorOptions& options = {});
Tensor randint_like(const Tensor& model, std::int64_t low, std::int64_t high, const TensorOptions& options = {});

}  // namespace halfstep
