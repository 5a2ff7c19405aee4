// The named parts of a model. nn::Module fills the tree in, and a policy goes by its names.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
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
  /// A call of it keeps only its inputs for backward. Memory is all that this changes.
  mutable bool recomputes = false;
  /// Its forward asks `recomputes`, and chooses the checkpoints within it.
  bool places_checkpoints = false;

  bool is_linear = false;
  /// The weight of a Linear is frozen or only for inference, so the first use in 16 bits may round it for good.
  bool may_round_weight = false;
  /// LoRA's: y = W x + scale B A x. The tensors are among the parameters too.
  struct Adapter {
    Tensor a;
    Tensor b;
    double scale;
  };
  std::optional<Adapter> adapter;
  /// Of a model with adapters: the name by which others find its frozen weights.
  std::string base_model;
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

inline std::int64_t count_modules(const ModuleTree& tree) {
  std::int64_t count = 0;
  for_each_module(tree, [&](const std::string& /*path*/, const ModuleTree& /*module*/) { ++count; });
  return count;
}

/// A block is a layer with others inside, and with at most half of the model. A checkpoint around more saves nothing.
inline void set_recompute(const ModuleTree& model, bool on) {
  const auto mark = [on, all = count_modules(model)](const auto& self, const ModuleTree& module) -> void {
    const bool is_block = module.is_layer && !module.children.empty() && 2 * count_modules(module) <= all;
    module.recomputes = on && (is_block || module.places_checkpoints);
    if (module.places_checkpoints) return;
    for (const auto& [name, child] : module.children) self(self, *child);
  };
  mark(mark, model);
}

inline void set_training(ModuleTree& module, bool on) {
  if (std::exchange(module.training, on) == on) return;
  thread_state().modes_digest += (on ? -1 : 1) * std::hash<ModuleTree*>()(&module);
}

}  // namespace halfstep::detail
