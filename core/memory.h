#pragma once

#include <cstdint>

#include "halfstep/core/device.h"

namespace halfstep {

struct MemoryStats {
  std::int64_t live_bytes = 0;      ///< In tensors and in kernels' workspaces.
  std::int64_t peak_bytes = 0;      ///< The most that was live since `reset_peak_memory`.
  std::int64_t reserved_bytes = 0;  ///< Taken from the device: what is live, rounded up, and the cache.
};

MemoryStats memory_stats(Device device = {});
void reset_peak_memory(Device device = {});

/// Gives cached blocks back to the device. On the CPU it also frees oneDNN's plans, which `MemoryStats` does not count.
void empty_cache(Device device = {});

/// Caps `reserved_bytes`; an allocation past the cap throws. Zero restores the device's own capacity.
void set_memory_limit(Device device, std::int64_t bytes);

}  // namespace halfstep
