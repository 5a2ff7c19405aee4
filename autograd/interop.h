// Tensors' memory, for kernels of your own and for other libraries.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "halfstep/core/tensor.h"

namespace halfstep {

namespace detail {

void* checked_data(const Tensor& tensor, DType dtype, bool is_writable);

/// DLPack's description of memory, in its own numbers.
struct Foreign {
  void* data;
  int device_type;
  int device_id;
  int code;
  int bits;
  int lanes;
  Shape shape;
  Shape strides;
};

Foreign lend(const Tensor& tensor);
Tensor borrow(Foreign foreign, bool has_strides, std::function<void()> release);
void require_usable_dlpack(std::uint32_t major, std::uint64_t flags);

}  // namespace detail

/// The first element of a row-major tensor of T, in its device's memory. `void` takes any dtype. A tensor that is being
/// recorded is refused, since the tape would not see what is done with it. Ask for `const T` to read: once a
/// writable pointer is out, the tape saves copies of the tensor and Autocast casts it at every use.
template <class T>
T* data_ptr(const Tensor& tensor) {
  if constexpr (std::is_void_v<T>) {
    return detail::checked_data(tensor, tensor.dtype(), !std::is_const_v<T>);
  } else {
    return static_cast<T*>(
        detail::checked_data(tensor, detail::dtype_of<std::remove_const_t<T>>(), !std::is_const_v<T>));
  }
}

/// The `cudaStream_t` to which all of a GPU's work goes. A kernel that is launched there needs no other waiting.
void* cuda_stream(Device device);

/// Shares a tensor's memory, without its tape, as a `DLManagedTensorVersioned` or a `DLManagedTensor` from dlpack.h. It
/// waits for the device. The receiver calls the deleter, once its own work on the memory has ended.
template <class Managed>
Managed* to_dlpack(const Tensor& tensor) {
  struct Holder {
    Tensor owner;
    detail::Foreign foreign;
    Managed managed;
  };
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the device's type is set below.
  auto* holder = new Holder{detail::alias(tensor), detail::lend(tensor), {}};
  auto& [owner, foreign, managed] = *holder;
  if constexpr (requires { holder->managed.version; }) managed.version = {1, 0};
  managed.manager_ctx = holder;
  managed.deleter = [](Managed* self) { delete static_cast<Holder*>(self->manager_ctx); };
  auto& out = managed.dl_tensor;
  out.data = foreign.data;
  out.device = {static_cast<decltype(out.device.device_type)>(foreign.device_type), foreign.device_id};
  out.dtype = {static_cast<std::uint8_t>(foreign.code), static_cast<std::uint8_t>(foreign.bits), 1};
  out.ndim = static_cast<int>(foreign.shape.size());
  out.shape = foreign.shape.begin();
  out.strides = foreign.strides.begin();
  return &managed;
}

/// Takes over either kind, whose producer must have finished writing it. Its deleter is called when the last view has
/// gone. If this throws, it is still the caller's.
template <class Managed>
Tensor from_dlpack(Managed* managed) {
  if constexpr (requires { managed->version; }) detail::require_usable_dlpack(managed->version.major, managed->flags);
  const auto& in = managed->dl_tensor;
  return detail::borrow({static_cast<char*>(in.data) + in.byte_offset, in.device.device_type, in.device.device_id,
                         in.dtype.code, in.dtype.bits, in.dtype.lanes, Shape(in.shape, in.shape + in.ndim),
                         in.strides != nullptr ? Shape(in.strides, in.strides + in.ndim) : Shape()},
                        in.strides != nullptr, [managed] {
                          if (managed->deleter != nullptr) managed->deleter(managed);
                        });
}

}  // namespace halfstep
