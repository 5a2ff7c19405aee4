// New tensors. The random ones give the same numbers on every device and with any number of threads.
#pragma once

#include <cstdint>

#include "halfstep/core/tensor.h"

namespace halfstep {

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

Tensor zeros_like(const Tensor& model, const TensorOptions& options = {});
Tensor ones_like(const Tensor& model, const TensorOptions& options = {});
Tensor full_like(const Tensor& model, double value, const TensorOptions& options = {});
Tensor rand_like(const Tensor& model, const TensorOptions& options = {});
Tensor randn_like(const Tensor& model, const TensorOptions& options = {});
Tensor randint_like(const Tensor& model, std::int64_t high, const TensorOptions& options = {});
Tensor randint_like(const Tensor& model, std::int64_t low, std::int64_t high, const TensorOptions& options = {});

}  // namespace halfstep
