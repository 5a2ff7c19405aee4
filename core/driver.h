#pragma once

#include <cstddef>

#include "halfstep/core/device.h"

namespace halfstep::detail {

/// The little that core needs from a device. The back ends in kernels/ implement it.
class Driver {
 public:
  virtual ~Driver() = default;

  /// Null when the device has no room.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void free(void* data) noexcept = 0;
  /// Hands what has been freed on to the system, where `free` does not.
  virtual void trim() noexcept {}
  /// Frees the plans that a library has made for each shape of problem.
  virtual void drop_plans() {}
  /// The most that may be allocated in all.
  virtual std::size_t capacity() const = 0;

  /// `host` may be reused as soon as this returns.
  virtual void copy_from_host(void* data, const void* host, std::size_t bytes) = 0;
  /// Waits for the work that writes `data`.
  virtual void copy_to_host(void* host, const void* data, std::size_t bytes) = 0;
  virtual void fill_zero(void* data, std::size_t bytes) = 0;
  virtual void wait() = 0;
  /// Waits too, but leaves any error for later.
  virtual void drain() noexcept {}
};

Driver& driver(Device device);

}  // namespace halfstep::detail
