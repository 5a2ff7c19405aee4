// Containers, Slurm and systemd limit a process through Linux's control groups, while the machine still reports all of
// its memory and cores.
#pragma once

#include <filesystem>
#include <limits>

namespace halfstep::kernels::cpu {

/// Infinite where there is no limit.
struct CgroupLimits {
  double bytes = std::numeric_limits<double>::infinity();
  /// Seconds of processor time in each second.
  double cores = std::numeric_limits<double>::infinity();
};

/// The tightest limits of this process's groups and their ancestors, in version 1 or 2. `root` holds proc/ and sys/.
CgroupLimits read_cgroup_limits(const std::filesystem::path& root = "/");

}  // namespace halfstep::kernels::cpu
