#pragma once

#include <cstdint>
#include <string>

#include "halfstep/core/device.h"

namespace halfstep {

/// Bytes by what they hold. Together they are what is reserved.
struct MemoryUse {
  std::int64_t total() const { return weights + gradients + optimizer_state + activations + workspaces + cache; }

  std::int64_t weights = 0;  ///< With buffers, and 16-bit copies.
  std::int64_t gradients = 0;
  std::int64_t optimizer_state = 0;
  std::int64_t activations = 0;  ///< With all other tensors, such as data.
  std::int64_t workspaces = 0;
  std::int64_t cache = 0;  ///< Freed blocks, and what rounding adds to the others.
};

/// As in "1.2 GiB: weights 230.8 MiB, gradients ...".
std::string to_string(const MemoryUse& use);

struct MemoryStats {
  std::int64_t live_bytes = 0;      ///< In tensors and in kernels' workspaces.
  std::int64_t peak_bytes = 0;      ///< The most that was live since `reset_peak_memory`.
  std::int64_t reserved_bytes = 0;  ///< Taken from the device: what is live, rounded up, and the cache.
  MemoryUse now = {};
  MemoryUse at_peak = {};
};

MemoryStats memory_stats(Device device = {});
void reset_peak_memory(Device device = {});

/// Gives cached blocks back to the device. On the CPU it also frees oneDNN's plans, which `MemoryStats` does not count.
void empty_cache(Device device = {});

/// Caps `reserved_bytes`; an allocation past it throws `OutOfMemory`. Zero restores the device's own capacity.
void set_memory_limit(Device device, std::int64_t bytes);

namespace detail {

/// In B, KiB, MiB or GiB.
std::string byte_count(std::int64_t bytes);

/// The cap, or else the device's capacity.
std::int64_t memory_limit(Device device);

}  // namespace detail
}  // namespace halfstep
