#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "halfstep/core/device.h"
#include "halfstep/core/memory.h"

namespace halfstep::detail {

struct Node;
struct CastSource;

/// The row of a `MemoryUse` in which a block is counted.
using Use = std::int64_t MemoryUse::*;

/// A block of memory that tensors view. Its version counts writes, so that whoever kept a view or made a copy
/// can tell that it is out of date.
class Storage {
 public:
  /// Takes uninitialised memory from the device's caching allocator.
  Storage(Device device, std::size_t bytes, Use use = &MemoryUse::workspaces);
  /// Borrows memory that the caller keeps alive.
  Storage(Device device, void* borrowed) : device_(device), data_(borrowed), borrowed_(true) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  Device device() const { return device_; }
  void* data() const { return data_; }
  std::size_t bytes() const { return bytes_; }

  Use use() const { return use_; }
  void count_as(Use use);
  /// Whether others have its address, and may write to it with no change of version.
  bool is_exposed() const { return borrowed_ || lent_; }
  void set_lent(bool lent) { lent_ = lent; }
  /// For borrowed memory: tells its owner, once the device has done with it.
  void on_release(std::function<void()> release) { release_ = std::move(release); }
  std::uint64_t version() const { return version_; }
  void mark_written() {
    ++version_;
    saved_.store(false, std::memory_order_relaxed);
    backup.reset();
  }
  /// Whether the tape may rely on the present values. Threads that share a frozen weight all set it.
  bool is_saved() const { return saved_.load(std::memory_order_relaxed); }
  void mark_saved() { saved_.store(true, std::memory_order_relaxed); }

  /// No other storage has it, and later ones have higher ones.
  std::uint64_t serial() const { return serial_; }
  static std::uint64_t next_serial();

  /// The recorded op whose result this is.
  std::weak_ptr<Node> producer;
  /// What it was copied from, by an op that gives a view at other times.
  std::weak_ptr<Storage> original;
  /// The values that the tape had saved when the address was lent.
  std::shared_ptr<Storage> backup;
  /// The weight that Autocast made this a copy of.
  std::shared_ptr<const CastSource> cast_source;

 private:
  Device device_;
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  Use use_ = &MemoryUse::activations;
  std::uint64_t version_ = 0;
  std::uint64_t serial_ = next_serial();
  bool borrowed_ = false;
  bool lent_ = false;
  std::atomic<bool> saved_ = false;
  std::function<void()> release_;
};

}  // namespace halfstep::detail
