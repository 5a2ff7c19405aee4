#pragma once

#include <fnmatch.h>

#include <string>

namespace halfstep::detail {

/// Whether a shell-style `glob` matches a dotted name or a module above it: "layer1" matches "layer1.0.bn1.weight".
inline bool glob_covers(const std::string& glob, const std::string& name) {
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0 || fnmatch((glob + ".*").c_str(), name.c_str(), 0) == 0;
}

}  // namespace halfstep::detail
