#include "halfstep/autograd/dispatch/raw.h"

#include <array>

#include "halfstep/autograd/dispatch/observer.h"
#include "halfstep/core/layout.h"

namespace halfstep::detail {
namespace {

Tensor weighted_squares(std::span<const Tensor> tensors, Device device, double factor) {
  std::vector<Tensor> dense;
  std::vector<kernels::Flat> flats;
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined() || !is_floating(tensor.dtype())) continue;
    dense.push_back(is_dense(tensor.shape(), tensor.strides()) ? tensor : copy_of(tensor, tensor.dtype()));
    flats.push_back(flat_of(dense.back()));
  }
  Tensor sum = empty({}, float64, device);
  kernels::backend(device).sum_squares(flats, factor, data_of<double>(sum));
  return sum;
}

}  // namespace

kernels::View view_of(const Tensor& tensor) {
  return {tensor.data(), tensor.dtype(), tensor.shape(), tensor.strides()};
}

kernels::View view_of(const Tensor& tensor, const Shape& shape) {
  return {tensor.data(), tensor.dtype(), shape, broadcast_strides(tensor.shape(), tensor.strides(), shape)};
}

kernels::View constant_view(double value, const Shape& shape) {
  if (Observer* watching = observer()) watching->reads_number(value);
  return {nullptr, float64, shape, broadcast_strides({}, {}, shape), value};
}

kernels::Flat flat_of(const Tensor& tensor) { return {tensor.data(), tensor.dtype(), tensor.numel()}; }

bool has_strides(const Tensor& tensor, const Shape& strides) {
  return same_layout(tensor.shape(), tensor.strides(), strides);
}

Shape dense_strides(const Tensor& tensor) {
  if (repeats_elements(tensor.shape(), tensor.strides())) return contiguous_strides(tensor.shape());
  return strides_in_order(tensor.shape(), memory_order(tensor.shape(), tensor.strides()));
}

void map_into(const Tensor& out, const kernels::formula::Any& formula, DType compute,
              std::span<const kernels::View> in) {
  if (out.numel() > 0) backend_of(out).map(formula, compute, view_of(out), in);
}

void fill(const Tensor& out, double value) {
  // Passing through FP32 could round a value twice on its way to 16 bits, or turn a tiny one into `false`.
  map_into(out, kernels::formula::Copy(), out.dtype() == float32 ? float32 : float64,
           std::array{constant_view(value, out.shape())});
}

void copy_into(const Tensor& out, const Tensor& source) {
  map_into(out, kernels::formula::Copy(), source.dtype(), std::array{view_of(source, out.shape())});
}

void add_into(const Tensor& out, const Tensor& addend) {
  map_into(out, kernels::formula::Add(), out.dtype(), std::array{view_of(out), view_of(addend, out.shape())});
}

Tensor copy_of(const Tensor& source, DType dtype, const std::optional<Shape>& strides) {
  Tensor copy = empty(source.shape(), dtype, source.device(), strides ? *strides : dense_strides(source));
  copy_into(copy, source);
  return copy;
}

Tensor copy_to_device(const Tensor& source, Device device) {
  if (source.device() == device) return copy_of(source, source.dtype());
  if (!source.device().is_cpu() && !device.is_cpu()) {
    return copy_to_device(copy_to_device(source, Device::cpu()), device);
  }
  const Tensor dense = is_dense(source.shape(), source.strides()) ? source : copy_of(source, source.dtype());
  Tensor copy = empty(dense.shape(), dense.dtype(), device, dense_strides(dense));
  const std::size_t bytes = copy.impl().storage->bytes();
  if (bytes > 0 && device.is_cpu()) backend_of(dense).copy_to_host(copy.data(), dense.data(), bytes);
  if (bytes > 0 && !device.is_cpu()) backend_of(copy).copy_from_host(copy.data(), dense.data(), bytes);
  return copy;
}

Tensor zeros_with_strides(const Shape& shape, DType dtype, Device device, const std::optional<Shape>& strides) {
  Tensor zeros = empty(shape, dtype, device, strides);
  if (zeros.numel() > 0) backend_of(zeros).fill_zero(zeros.data(), zeros.impl().storage->bytes());
  return zeros;
}

void scale_all(std::span<const Tensor> tensors, const Tensor& factor) {
  std::vector<kernels::Conversion> conversions;
  for (const Tensor& tensor : tensors) conversions.push_back({flat_of(tensor), rows_of(tensor)});
  backend_of(factor).convert(conversions, data_of<double>(factor), nullptr);
}

Tensor sum_of_squares(std::span<const Tensor> tensors, Device device) { return weighted_squares(tensors, device, 1); }
Tensor finite_check(std::span<const Tensor> tensors, Device device) { return weighted_squares(tensors, device, 0); }

}  // namespace halfstep::detail
