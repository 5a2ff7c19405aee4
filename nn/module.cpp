#include "halfstep/nn/module.h"

#include <algorithm>
#include <optional>
#include <unordered_set>

#include "halfstep/core/check.h"
#include "halfstep/core/glob.h"
#include "halfstep/nn/module_tree.h"

namespace halfstep {

nn::NamedTensors detail::collect(const ModuleTree& tree, nn::NamedTensors ModuleTree::* kind) {
  nn::NamedTensors all;
  for_each_module(tree, [&](const std::string& path, const ModuleTree& module) {
    for (const auto& [name, tensor] : module.*kind) all.emplace_back(join_names(path, name), tensor);
  });
  return all;
}

namespace nn {
namespace {

using namespace detail;

NamedTensors each_once(NamedTensors named) {
  std::unordered_set<const TensorImpl*> seen;
  std::erase_if(named, [&](const auto& entry) { return !seen.insert(&entry.second.impl()).second; });
  return named;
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

/// The callee's path, by the nearest running module that holds it.
std::string path_from(const ModuleScope& caller, const ModuleTree& callee) {
  for (const ModuleScope* scope = &caller; scope != nullptr; scope = scope->caller.get()) {
    if (const auto path = path_within(*scope->module, &callee)) return join_names(scope->path, *path);
  }
  for (const auto& [name, parameter] : collect(callee, &ModuleTree::parameters)) {
    require(
        !parameter.requires_grad(),
        "Module: {} calls a layer that it never added, so that layer's '{}', of shape {}, would be neither trained nor "
        "saved. Call add(\"name\", layer) in the constructor, or freeze() the layer.",
        caller.path.empty() ? "the model" : "'" + caller.path + "'", name, parameter.shape());
  }
  return caller.path;
}

}  // namespace

Module::Module() : tree_(std::make_shared<ModuleTree>()) {}

void Module::add(const std::string& name, Module& module) {
  check_name(*tree_, name);
  require(!path_within(*module.tree_, tree_.get()), "Module: adding '{}' would put a module inside itself", name);
  tree_->children.emplace_back(name, module.tree_);
}

Tensor Module::add_parameter(const std::string& name, const Tensor& parameter) {
  check_name(*tree_, name);
  require(parameter.defined(), "Module: parameter '{}' is an undefined tensor. Give it a value before adding it.",
          name);
  return tree_->parameters.emplace_back(name, parameter.set_requires_grad()).second;
}

Tensor Module::add_buffer(const std::string& name, const Tensor& buffer) {
  check_name(*tree_, name);
  require(buffer.defined(), "Module: buffer '{}' is an undefined tensor. Give it a value before adding it.", name);
  return tree_->buffers.emplace_back(name, buffer).second;
}

NamedTensors Module::named_parameters() const { return each_once(collect(*tree_, &ModuleTree::parameters)); }
NamedTensors Module::named_buffers() const { return each_once(collect(*tree_, &ModuleTree::buffers)); }

std::vector<Tensor> Module::parameters() const {
  std::vector<Tensor> list;
  for (const auto& [name, parameter] : named_parameters()) list.push_back(parameter);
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
  for_each_module(*tree_, [on](const std::string& /*path*/, ModuleTree& module) { module.training = on; });
}

bool Module::is_training() const { return tree_->training; }
bool Module::is_frozen() const { return tree_->frozen && std::ranges::none_of(parameters(), &Tensor::requires_grad); }
void Module::stay_wide() { tree_->stays_wide = true; }

void Module::freeze(const std::string& glob) {
  const NamedTensors all = collect(*tree_, &ModuleTree::parameters);
  const auto matches = [&](const auto& entry) { return glob_covers(glob, entry.first); };
  if (!all.empty() && std::ranges::none_of(all, matches)) {
    std::vector<std::string> names;
    for (const auto& [name, parameter] : all) names.push_back(name);
    fail("freeze: '{}' matches no parameter. {}", glob, nearest_names(glob, names));
  }
  for_each_module(*tree_, [&](const std::string& path, ModuleTree& module) {
    for (const auto& [name, parameter] : module.parameters) {
      if (!glob_covers(glob, join_names(path, name))) continue;
      parameter.set_requires_grad(false);
      module.frozen = true;
    }
  });
}

Module::Scope::Scope(const Module& module) : caller_(context().scope) {
  context().scope = std::make_shared<ModuleScope>(
      ModuleScope{module.tree_, caller_ ? path_from(*caller_, *module.tree_) : "", caller_});
}

Module::Scope::~Scope() { context().scope = std::move(caller_); }

}  // namespace nn
}  // namespace halfstep
