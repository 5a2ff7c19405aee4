// Kernels on tensors, with no checks, no casts and no tape. Ops are built from these.
#pragma once

#include <span>
#include <vector>

#include "halfstep/core/tensor.h"
#include "halfstep/kernels/backend.h"

namespace halfstep::detail {

inline kernels::Backend& backend_of(const Tensor& tensor) { return kernels::backend(tensor.device()); }

kernels::View view_of(const Tensor& tensor);
/// The tensor stretched to `shape` by broadcasting.
kernels::View view_of(const Tensor& tensor, const Shape& shape);
kernels::View constant_view(double value, const Shape& shape);

/// These take dense tensors.
kernels::Flat flat_of(const Tensor& tensor);

inline kernels::Rows rows_of(const Tensor& dense) { return {dense.data(), dense.dtype()}; }

template <class T>
T* data_of(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data()) : nullptr;
}

bool has_strides(const Tensor& tensor, const Shape& strides);

/// Gapless strides in the order that the tensor's dimensions have in memory.
Shape dense_strides(const Tensor& tensor);

void map_into(const Tensor& out, const kernels::formula::Any& formula, DType compute,
              std::span<const kernels::View> in);
void fill(const Tensor& out, double value);

/// Converts and broadcasts `source`, which is on the same device.
void copy_into(const Tensor& out, const Tensor& source);
void add_into(const Tensor& out, const Tensor& addend);

/// New data, with `dense_strides` unless others are given.
Tensor copy_of(const Tensor& source, DType dtype, const std::optional<Shape>& strides = {});
Tensor copy_to_device(const Tensor& source, Device device);
Tensor zeros_with_strides(const Shape& shape, DType dtype, Device device, const std::optional<Shape>& strides = {});

/// Multiplies dense tensors in place, by a scalar on their device.
void scale_all(std::span<const Tensor> tensors, const Tensor& factor);

// These give an FP64 scalar on `device`, and pass over undefined tensors and integers.

Tensor sum_of_squares(std::span<const Tensor> tensors, Device device);
/// 0 if every element is finite, and otherwise NaN.
Tensor finite_check(std::span<const Tensor> tensors, Device device);

}  // namespace halfstep::detail
