#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "halfstep/nn/module.h"

namespace halfstep::detail {

/// What a module has registered. It is shared and apart from the module, so nothing that refers to it can dangle.
struct ModuleTree {
  nn::NamedTensors parameters;
  nn::NamedTensors buffers;
  std::vector<std::pair<std::string, std::shared_ptr<ModuleTree>>> children;
  bool training = true;
  bool frozen = false;
  bool stays_wide = false;
};

inline std::string join_names(const std::string& path, const std::string& name) {
  return path.empty() || name.empty() ? path + name : path + "." + name;
}

/// Calls `visitor(path, tree)` for a module and then for each one inside it.
template <class Tree, class Visitor>
void for_each_module(Tree& tree, const Visitor& visitor, const std::string& path = "") {
  visitor(path, tree);
  for (const auto& [name, child] : tree.children) for_each_module<Tree>(*child, visitor, join_names(path, name));
}

/// Parameters or buffers under their full names. A tied tensor is there under each of its names.
nn::NamedTensors collect(const ModuleTree& tree, nn::NamedTensors ModuleTree::* kind);

}  // namespace halfstep::detail
