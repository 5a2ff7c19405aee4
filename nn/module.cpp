#include "halfstep/nn/module.h"

#include <algorithm>
#include <optional>
#include <unordered_set>

#include "halfstep/amp/autocast/table_hook.h"
#include "halfstep/amp/module_tree.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/glob.h"

namespace halfstep {

namespace nn {
namespace {

using namespace detail;

NamedTensors each_once(NamedTensors named) {
  std::unordered_set<const TensorImpl*> seen;
  std::erase_if(named, [&](const auto& entry) { return !seen.insert(&entry.second.impl()).second; });
  return named;
}

NamedTensors matching(const char* caller, const ModuleTree& tree, const std::string& glob) {
  NamedTensors chosen = collect(tree, &ModuleTree::parameters);
  std::vector<std::string> names;
  for (const auto& [name, parameter] : chosen) names.push_back(name);
  std::erase_if(chosen, [&](const auto& entry) { return !glob_covers(glob, entry.first); });
  if (chosen.empty() && !names.empty()) {
    fail("{}: '{}' matches no parameter. {}", caller, glob, nearest_names(glob, names));
  }
  return chosen;
}

void check_name(const ModuleTree& tree, const std::string& name) {
  const auto has_it = [&](const auto& list) {
    return std::ranges::any_of(list, [&](const auto& entry) { return entry.first == name; });
  };
  require(!name.empty(), "Module: a parameter, buffer or module needs a name");
  require(!has_it(tree.parameters) && !has_it(tree.buffers) && !has_it(tree.children),
          "Module: the name '{}' is already taken", name);
}

std::optional<std::string> path_within(const ModuleTree& tree, const ModuleTree* wanted) {
  if (&tree == wanted) return "";
  for (const auto& [name, child] : tree.children) {
    if (child.get() == wanted) return name;
  }
  for (const auto& [name, child] : tree.children) {
    if (const auto rest = path_within(*child, wanted)) return join_names(name, *rest);
  }
  return std::nullopt;
}

using ScopePointer = std::shared_ptr<const ModuleScope>;
using TreePointer = std::shared_ptr<const ModuleTree>;

std::string name_of_caller(const ModuleScope& caller) {
  return caller.path.empty() ? "the model" : "'" + caller.path + "'";
}

bool is_running(const ModuleScope* scope, const TreePointer& module) {
  return scope != nullptr && (scope->module == module || is_running(scope->caller.get(), module));
}

/// The callee's path is by the nearest running module that holds it.
ScopePointer enter_from(const ScopePointer& caller, const TreePointer& callee) {
  for (const ModuleScope* scope = caller.get(); scope != nullptr; scope = scope->caller.get()) {
    if (const auto path = path_within(*scope->module, callee.get())) {
      return std::make_shared<ModuleScope>(
          ModuleScope{callee, join_names(scope->path, *path), caller, caller->entered_at});
    }
  }
  for (const auto& [name, parameter] : collect(*callee, &ModuleTree::parameters)) {
    require(
        !parameter.requires_grad(),
        "Module: {} calls a layer that it never added, so that layer's '{}', of shape {}, would be neither trained nor "
        "saved. Call add(\"name\", layer) in the constructor, or freeze() the layer.",
        name_of_caller(*caller), name, parameter.shape());
  }
  return std::make_shared<ModuleScope>(
      ModuleScope{callee, caller->path, caller, caller->entered_at, /*is_stray=*/true});
}

/// A model may be entered by any method, so paths do not start at the first module that is called. They start at the
/// model that the policy was made for or, failing that, at the outermost module that holds the callee.
ScopePointer enter(const ScopePointer& caller, const TreePointer& callee) {
  const TableHook* hook = TableHook::from(context().cast_hook.get());
  const TreePointer model = hook != nullptr ? hook->policy.model() : nullptr;
  if (model && !is_running(caller.get(), model) && path_within(*model, callee.get())) {
    return enter_from(std::make_shared<ModuleScope>(ModuleScope{model, "", caller}), callee);
  }
  if (caller) return enter_from(caller, callee);
  TreePointer root = callee;
  while (const TreePointer parent = root->parent.lock()) root = parent;
  if (hook != nullptr) hook->latest_root = root;
  const std::size_t entered_at = path_within(*root, callee.get())->size();
  return enter_from(std::make_shared<ModuleScope>(ModuleScope{root, "", nullptr, entered_at}), callee);
}

/// The model's eval() does not reach a layer that it never added.
void require_mode_follows_model(const ModuleTree& module) {
  for (const ModuleScope* scope = context().scope.get(); scope != nullptr; scope = scope->caller.get()) {
    if (!scope->is_stray || !path_within(*scope->module, &module)) continue;
    require(scope->caller->module->training,
            "Module: {} calls a layer that it never added, such as a Dropout, so eval() has left that layer in "
            "training mode. Call add(\"name\", layer) in the constructor.",
            name_of_caller(*scope->caller));
  }
}

}  // namespace

Module::Module() : tree_(std::make_shared<ModuleTree>()) {}
Module::Module(AsLayer /*tag*/) : Module() { tree_->is_layer = true; }

void Module::add(const std::string& name, Module& module) {
  check_name(*tree_, name);
  require(!path_within(*module.tree_, tree_.get()), "Module: adding '{}' would put a module inside itself", name);
  tree_->children.emplace_back(name, module.tree_);
  module.tree_->parent = tree_;
}

Tensor Module::add_parameter(const std::string& name, const Tensor& parameter) {
  check_name(*tree_, name);
  require(parameter.defined(), "Module: parameter '{}' is an undefined tensor. Give it a value before adding it.",
          name);
  counted_as(&MemoryUse::weights, parameter);
  return tree_->parameters.emplace_back(name, parameter.set_requires_grad()).second.owners_handle();
}

Tensor Module::add_buffer(const std::string& name, const Tensor& buffer) {
  check_name(*tree_, name);
  require(buffer.defined(), "Module: buffer '{}' is an undefined tensor. Give it a value before adding it.", name);
  return tree_->buffers.emplace_back(name, counted_as(&MemoryUse::weights, buffer)).second.owners_handle();
}

NamedTensors Module::named_parameters() const { return each_once(collect(*tree_, &ModuleTree::parameters)); }
NamedTensors Module::named_buffers() const { return each_once(collect(*tree_, &ModuleTree::buffers)); }

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> list;
  for (const auto& [name, parameter] : named_parameters()) list.push_back(parameter);
  return list;
}

std::vector<Tensor> Module::parameters(const std::string& glob) const {
  std::vector<Tensor> list;
  for (const auto& [name, parameter] : each_once(matching("parameters", *tree_, glob))) list.push_back(parameter);
  return list;
}

std::vector<std::string> Module::module_names() const {
  std::vector<std::string> names;
  for_each_module(*tree_, [&](const std::string& path, const ModuleTree& /*module*/) {
    if (!path.empty()) names.push_back(path);
  });
  return names;
}

void Module::train(bool on) {
  for_each_module(*tree_, [on](const std::string& /*path*/, ModuleTree& module) { set_training(module, on); });
}

bool Module::is_training() const {
  if (SavedTensorHooks* saving_hooks = context().saving_hooks) {
    saving_hooks->pin([tree = tree_, other = tree_->training]() mutable { std::swap(tree->training, other); });
  }
  if (tree_->training) require_mode_follows_model(*tree_);
  return tree_->training;
}

bool Module::is_frozen() const { return tree_->frozen && std::ranges::none_of(parameters(), &Tensor::requires_grad); }
void Module::stay_wide() { tree_->stays_wide = true; }

void Module::recompute(bool on) { set_recompute(*tree_, on); }
void Module::place_own_checkpoints() { tree_->places_checkpoints = true; }
bool Module::recomputes() const { return tree_->recomputes; }

bool Module::needs_checkpoint() const {
  return tree_->recomputes && !tree_->places_checkpoints && context().saving_hooks == nullptr;
}

void Module::freeze(const std::string& glob) {
  matching("freeze", *tree_, glob);
  for_each_module(*tree_, [&](const std::string& path, ModuleTree& module) {
    for (const auto& [name, parameter] : module.parameters) {
      if (!glob_covers(glob, join_names(path, name))) continue;
      parameter.set_requires_grad(false);
      module.frozen = true;
    }
  });
}

Module::Scope::Scope(const Module& module) : caller_(context().scope) {
  if (caller_ && caller_->module == module.tree_) return;
  for (const NamedTensors* named : {&module.tree_->parameters, &module.tree_->buffers}) {
    for (const auto& [name, tensor] : *named) {
      require(!tensor.impl().was_rebound,
              "Module: the handle of '{0}' was given another tensor, which would be neither trained, moved nor saved. "
              "In place of {0} = value, write hs::assign({0}, value).",
              name);
    }
  }
  context().scope = enter(caller_, module.tree_);
  module.tree_->was_entered.store(true, std::memory_order_relaxed);
}

Module::Scope::~Scope() { context().scope = std::move(caller_); }

}  // namespace nn
}  // namespace halfstep
