// The named parts of a model. nn::Module fills the tree in, and a policy goes by its names.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "halfstep/autograd/context.h"

namespace halfstep::detail {

/// What a module has registered. It is shared and apart from the module, so nothing that refers to it can dangle.
struct ModuleTree {
  using Tensors = std::vector<std::pair<std::string, Tensor>>;

  Tensors parameters;
  Tensors buffers;
  std::vector<std::pair<std::string, std::shared_ptr<ModuleTree>>> children;
  /// The latest module that added it.
  std::weak_ptr<ModuleTree> parent;
  bool training = true;
  bool frozen = false;
  bool stays_wide = false;
  /// It has a forward of its own, unlike a list of modules.
  bool is_layer = false;
  /// It has been called, and not only had its `forward` called.
  mutable std::atomic<bool> was_entered = false;
  /// For `ema_update`, the FP32 averages behind its 16-bit tensors, by name.
  StateDict masters;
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
inline ModuleTree::Tensors collect(const ModuleTree& tree, ModuleTree::Tensors ModuleTree::* kind) {
  ModuleTree::Tensors all;
  for_each_module(tree, [&](const std::string& path, const ModuleTree& module) {
    for (const auto& [name, tensor] : module.*kind) all.emplace_back(join_names(path, name), tensor);
  });
  return all;
}

inline void set_training(ModuleTree& module, bool on) {
  if (std::exchange(module.training, on) == on) return;
  thread_state().modes_digest += (on ? -1 : 1) * std::hash<ModuleTree*>()(&module);
}

}  // namespace halfstep::detail
