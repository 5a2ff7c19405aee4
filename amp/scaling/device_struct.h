#pragma once

#include <cstddef>

#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/cast.h"

namespace halfstep::detail {

/// A struct of doubles that lives on a device, where kernels read and write it without the host waiting.
template <class Fields>
class DeviceStruct {
 public:
  static constexpr std::int64_t count = sizeof(Fields) / sizeof(double);

  explicit DeviceStruct(const Fields& fields) : values_(empty({count}, float64, Device::cpu())) { write(fields); }
  /// Uninitialised.
  explicit DeviceStruct(Device device) : values_(empty({count}, float64, device)) {}

  Device device() const { return values_.device(); }

  /// Its address on `device`, to which it first moves if it must.
  Fields* on(Device device) {
    values_ = to(values_, device);
    return data_of<Fields>(values_);
  }

  const Tensor& values() const { return values_; }

  /// One field, given by `offsetof`, as a scalar tensor.
  Tensor field(std::size_t offset) const {
    return alias(values_, {}, {}, static_cast<std::int64_t>(offset / sizeof(double)));
  }

  /// This waits for the device.
  Fields read() const {
    Fields fields;
    values_.copy_to_host(&fields, float64);
    return fields;
  }

  /// This does not.
  kernels::Reading read_later() const { return backend_of(values_).read_later(data_of<double>(values_), count); }

  void write(const Fields& fields) const { backend_of(values_).copy_from_host(values_.data(), &fields, sizeof fields); }

 private:
  Tensor values_;
};

}  // namespace halfstep::detail
