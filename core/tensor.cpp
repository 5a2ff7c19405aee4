#include "halfstep/core/tensor.h"

#include <cstring>

#include "halfstep/core/check.h"
#include "halfstep/core/driver.h"
#include "halfstep/core/element.h"
#include "halfstep/core/layout.h"

namespace halfstep {
namespace {

void check_sizes(const Shape& shape) {
  double elements = 1;
  for (const std::int64_t size : shape) {
    require(size >= 0, "a tensor's sizes cannot be negative, got {}", shape);
    elements *= static_cast<double>(std::max<std::int64_t>(size, 1));
  }
  require(elements < 0x1p56, "out of memory: no device holds a tensor of shape {}", shape);
}

/// Appends the elements under dimension `dim` to `out`, in row-major order, and returns the new end.
template <class To, class From>
To* flatten(To* out, const From* in, const Shape& shape, const Shape& strides, std::size_t dim = 0) {
  if (dim == shape.size()) {
    *out = detail::convert<To>(*in);
    return out + 1;
  }
  for (std::int64_t i = 0; i < shape[dim]; ++i) out = flatten(out, in + i * strides[dim], shape, strides, dim + 1);
  return out;
}

template <class T>
Tensor from_values(std::span<const T> values, const Shape& shape, const TensorOptions& options) {
  check_sizes(shape);
  require(std::ssize(values) == shape.numel(), "tensor: shape {} holds {} values, got {}", shape, shape.numel(),
          values.size());
  const DType dtype = options.dtype.value_or(std::is_integral_v<T> ? int64 : float32);
  Tensor result = detail::empty(shape, dtype, options.device.value_or(Device::cpu()));
  const Tensor staged = result.device().is_cpu() ? result : detail::empty(shape, dtype, Device::cpu());
  detail::visit_dtype(dtype, [&](auto stored) {
    auto* out = static_cast<decltype(stored)*>(staged.data());
    for (const T value : values) *out++ = detail::convert<decltype(stored)>(value);
  });
  if (!staged.is(result) && !values.empty()) {
    detail::driver(result.device()).copy_from_host(result.data(), staged.data(), values.size() * size_of(dtype));
  }
  result.set_requires_grad(options.requires_grad);
  return result;
}

}  // namespace

void Tensor::fail_undefined() {
  fail(
      "this tensor is undefined: it was never given a value, or it is the grad() of a tensor that has no gradient. "
      "Test it with defined().");
}

std::int64_t Tensor::size(std::int64_t dim) const { return shape()[detail::wrap_dim("size", dim, shape())]; }

void* Tensor::data() const {
  const detail::TensorImpl& self = impl();
  return self.storage->data() == nullptr
             ? nullptr
             : static_cast<std::byte*>(self.storage->data()) + self.offset * size_of(self.dtype);
}

Tensor Tensor::owners_handle() const {
  Tensor handle = detail::mark_as_state(*this);
  handle.is_owners_ = true;
  return handle;
}

bool Tensor::is_sole_owner() const {
  return impl_.use_count() == 1 && impl_->storage.use_count() == 1 && !impl_->storage->is_exposed();
}

double Tensor::item() const {
  require(numel() == 1, "item: the tensor must have one element, got shape {}. Reduce it, or call to_vector.", shape());
  double value = 0;
  copy_to_host(&value, float64);
  return value;
}

void Tensor::copy_to_host(void* host, DType dtype) const {
  if (numel() == 0) return;
  const void* source = data();
  std::optional<detail::Storage> staged;
  if (!device().is_cpu()) {
    std::int64_t span = 1;
    for (std::size_t d = 0; d < shape().size(); ++d) span += (shape()[d] - 1) * strides()[d];
    staged.emplace(Device::cpu(), static_cast<std::size_t>(span * size_of(this->dtype())));
    detail::driver(device()).copy_to_host(staged->data(), source, staged->bytes());
    source = staged->data();
  }
  if (dtype == this->dtype() && detail::same_layout(shape(), strides(), detail::contiguous_strides(shape()))) {
    std::memcpy(host, source, numel() * size_of(dtype));
    return;
  }
  detail::visit_dtype(dtype, [&](auto to) {
    detail::visit_dtype(this->dtype(), [&](auto from) {
      flatten(static_cast<decltype(to)*>(host), static_cast<const decltype(from)*>(source), shape(), strides());
    });
  });
}

Tensor tensor(const std::vector<double>& values, const Shape& shape, const TensorOptions& options) {
  return from_values<double>(values, shape, options);
}

Tensor tensor(std::initializer_list<double> values, const Shape& shape, const TensorOptions& options) {
  return from_values<double>({values.begin(), values.size()}, shape, options);
}

Tensor tensor(std::span<const float> values, const Shape& shape, const TensorOptions& options) {
  return from_values(values, shape, options);
}

Tensor tensor(std::span<const std::int64_t> values, const Shape& shape, const TensorOptions& options) {
  return from_values(values, shape, options);
}

Tensor from_blob(void* data, const Shape& shape, const TensorOptions& options) {
  check_sizes(shape);
  const DType dtype = options.dtype.value_or(float32);
  require(data != nullptr || shape.numel() == 0, "from_blob: the pointer is null, for shape {}", shape);
  require(reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) == 0,
          "from_blob: {} data must lie at a multiple of {} bytes, got {}", dtype, size_of(dtype), data);
  Tensor result({.storage = std::make_shared<detail::Storage>(options.device.value_or(Device::cpu()), data),
                 .dtype = dtype,
                 .shape = shape,
                 .strides = detail::contiguous_strides(shape)});
  result.set_requires_grad(options.requires_grad);
  return result;
}

Tensor detail::empty(const Shape& shape, DType dtype, Device device, const std::optional<Shape>& strides) {
  check_sizes(shape);
  const auto bytes = static_cast<std::size_t>(shape.numel() * size_of(dtype));
  return Tensor({.storage = std::make_shared<Storage>(device, bytes, &MemoryUse::activations),
                 .dtype = dtype,
                 .shape = shape,
                 .strides = strides ? *strides : contiguous_strides(shape)});
}

Tensor detail::alias(const Tensor& tensor) {
  const TensorImpl& own = tensor.impl();
  return Tensor({own.storage, own.dtype, own.shape, own.strides, own.offset});
}

Tensor detail::alias(const Tensor& tensor, const Shape& shape, const Shape& strides, std::int64_t extra_offset) {
  check_sizes(shape);
  return Tensor({.storage = tensor.impl().storage,
                 .dtype = tensor.dtype(),
                 .shape = shape,
                 .strides = strides,
                 .offset = tensor.impl().offset + extra_offset,
                 .role = tensor.impl().role == Role::value ? Role::value : Role::view_of_state});
}

Tensor detail::mark_as_state(Tensor tensor) {
  tensor.impl().role = Role::state;
  return tensor;
}

Tensor detail::counted_as(Use use, Tensor tensor) {
  if (tensor.defined()) tensor.impl().storage->count_as(use);
  return tensor;
}

std::size_t detail::wrap_dim(const char* op, std::int64_t dim, const Shape& shape) {
  const std::int64_t rank = std::ssize(shape);
  require(-rank <= dim && dim < rank, "{}: shape {} has no dimension {}", op, shape, dim);
  return static_cast<std::size_t>(dim < 0 ? dim + rank : dim);
}

}  // namespace halfstep
