#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "halfstep/core/device.h"

namespace halfstep::detail {

/// A block of memory that tensors view. Its version counts writes, so that whoever kept a view or made a copy
/// can tell that it is out of date.
class Storage {
 public:
  /// Takes uninitialised memory from the device's caching allocator.
  Storage(Device device, std::size_t bytes);
  /// Borrows memory that the caller keeps alive.
  Storage(Device device, void* borrowed) : device_(device), data_(borrowed), exposed_(true) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  Device device() const { return device_; }
  void* data() const { return data_; }
  std::size_t bytes() const { return bytes_; }
  /// Whether others have its address, and may write to it with no change of version.
  bool is_exposed() const { return exposed_; }
  void expose() { exposed_ = true; }
  /// For borrowed memory: tells its owner, once the device has done with it.
  void on_release(std::function<void()> release) { release_ = std::move(release); }
  std::uint64_t version() const { return version_; }
  void mark_written() { ++version_; }

  /// No other storage has it, and later ones have higher ones.
  std::uint64_t serial() const { return serial_; }
  static std::uint64_t next_serial();

 private:
  Device device_;
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  std::uint64_t version_ = 0;
  std::uint64_t serial_ = next_serial();
  bool exposed_ = false;
  std::function<void()> release_;
};

}  // namespace halfstep::detail
