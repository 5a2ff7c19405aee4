#include "halfstep/kernels/cpu/cgroup.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace halfstep::kernels::cpu {
namespace {

namespace fs = std::filesystem;

bool lists(const std::string& names, const std::string& name) {
  return ("," + names + ",").find("," + name + ",") != std::string::npos;
}

/// This process's group in the hierarchy that has `controller`. Version 2 has one hierarchy, which names none.
std::optional<fs::path> own_group(const fs::path& root, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group)) {
    if (lists(controllers, controller)) return group;
  }
  return std::nullopt;
}

/// mountinfo writes a space or a backslash in octal, as \040 or \134.
std::string unescaped(std::string path) {
  for (std::size_t at = path.find('\\'); at < path.size() && at + 3 < path.size(); at = path.find('\\', at + 1)) {
    path.replace(at, 4, 1, static_cast<char>(std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8)));
  }
  return path;
}

/// The folders of that group and of its ancestors, as far as they are mounted. A container mounts only its own part.
std::vector<fs::path> group_folders(const fs::path& root, const std::string& controller) {
  const std::optional<fs::path> group = own_group(root, controller);
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; group && std::getline(mounts, line);) {
    // id parent device mounted-part mount-point options ... - type source controllers
    std::istringstream stream(line);
    const std::vector<std::string> fields(std::istream_iterator<std::string>(stream), {});
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (controller.empty() ? type != "cgroup2" : type != "cgroup" || !lists(fields.back(), controller)) continue;
    const fs::path below = group->lexically_relative(unescaped(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / fs::path(unescaped(fields[4])).relative_path());
    for (const fs::path& name : below) folders.push_back(folders.back() / name);
  }
  return folders;
}

/// "max", -1 and a missing file all mean that there is no limit.
void tighten(double& limit, std::istream& amount, std::istream* period = nullptr) {
  double value = 0;
  double divisor = 1;
  if (amount >> value && (period == nullptr || *period >> divisor) && value > 0 && divisor > 0) {
    limit = std::min(limit, value / divisor);
  }
}

}  // namespace

CgroupLimits read_cgroup_limits(const fs::path& root) {
  CgroupLimits limits;
  for (const fs::path& folder : group_folders(root, "")) {
    // Past memory.high a process is not killed, but all but stopped.
    for (const char* name : {"memory.max", "memory.high"}) {
      std::ifstream bytes(folder / name);
      tighten(limits.bytes, bytes);
    }
    std::ifstream quota_and_period(folder / "cpu.max");
    tighten(limits.cores, quota_and_period, &quota_and_period);
  }
  for (const fs::path& folder : group_folders(root, "memory")) {
    std::ifstream bytes(folder / "memory.limit_in_bytes");
    tighten(limits.bytes, bytes);
    // This one also counts the ancestors that are not mounted.
    std::ifstream statistics(folder / "memory.stat");
    for (std::string word; statistics >> word;) {
      if (word == "hierarchical_memory_limit") tighten(limits.bytes, statistics);
    }
  }
  for (const fs::path& folder : group_folders(root, "cpu")) {
    std::ifstream quota(folder / "cpu.cfs_quota_us");
    std::ifstream period(folder / "cpu.cfs_period_us");
    tighten(limits.cores, quota, &period);
  }
  return limits;
}

}  // namespace halfstep::kernels::cpu
