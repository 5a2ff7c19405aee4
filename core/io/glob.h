// Choosing modules and parameters by name.
#pragma once

#include <string>
#include <vector>

namespace halfstep::detail {

/// Whether a shell-style `glob` matches all of `name`. A name always matches itself.
bool glob_matches(const std::string& glob, const std::string& name);

/// Whether it matches a dotted name or a module above it: "layer1" covers "layer1.0.bn1.weight".
bool glob_covers(const std::string& glob, const std::string& name);

/// Those most like `wanted` first.
std::vector<std::string> by_likeness(const std::string& wanted, std::vector<std::string> names);

/// A sentence that offers the names which are most like `wanted`.
std::string nearest_names(const std::string& wanted, std::vector<std::string> names);

}  // namespace halfstep::detail
