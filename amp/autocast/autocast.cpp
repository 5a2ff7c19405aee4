#include "halfstep/amp/autocast/autocast.h"

#include "halfstep/amp/autocast/dispatch_table.h"
#include "halfstep/amp/autocast/table_hook.h"
#include "halfstep/amp/module_tree.h"
#include "halfstep/core/check.h"

namespace halfstep {
namespace detail {

amp::Rule TableHook::rule_for(Op op) const {
  if (!enabled || policy.level() == 0) return Rule::as_given;
  if (low == float32 && !only_moves(op)) return Rule::fp32;
  const std::string& path = module_path();
  for (std::size_t end = 1; context().scope && end <= context().scope->entered_at && !only_moves(op); ++end) {
    const bool ends_name = end == path.size() || path[end] == '.';
    if (ends_name && policy.keeps_fp32(op, path.substr(std::min(end + 1, path.size())))) return Rule::fp32;
  }
  return policy.rule_for(op, path);
}

void TableHook::require_followed(bool all_ran) const {
  const std::shared_ptr<const ModuleTree> root = policy.model() ? policy.model() : latest_root.lock();
  if (!root || !policy.keeps_any() || !enabled || low == float32 || policy.level() == 0) return;
  const auto has_run = [&](const ModuleTree& layer) {
    bool found = all_ran && layer.children.empty() && layer.parameters.empty();
    for_each_module(layer, [&](const std::string& /*path*/, const ModuleTree& part) {
      found = found || part.was_entered;
      for (const auto& [name, parameter] : part.parameters) found = found || narrowed.contains(&parameter.impl());
    });
    return found;
  };
  const auto check = [&](const auto& self, const ModuleTree& module, const std::string& path) -> void {
    const bool was_entered = module.was_entered || path.empty();
    // All the ops under such a module are kept, however they are reached.
    if (was_entered && policy.keeps_fp32(Op::leaf, path)) return;
    if (!was_entered && module.is_layer) {
      if (!has_run(module)) return;
      require(!policy.names(path),
              "keep_fp32: '{}' has never been called, so its ops would stay in 16 bits. Write layer(x) in place of "
              "layer.forward(x), or begin the method that you call with: const Scope scope(*this);",
              path);
    }
    for (const auto& [name, child] : module.children) self(self, *child, join_names(path, name));
  };
  check(check, *root, "");
}

std::optional<DType> TableHook::choose(Op op, std::span<const Tensor> inputs, DType widest) const {
  switch (rule_for(op)) {
    case Rule::low:
      for (const Tensor& input : inputs) {
        if (policy.keeps_any() && input.defined() && input.impl().is_parameter) narrowed.insert(&input.impl());
      }
      return low;
    case Rule::fp32: return float32;
    case Rule::as_given: return std::nullopt;
    case Rule::widest: break;
  }
  if (policy.level() < 2) return widest;
  // Above O1 a parameter counts as the 16-bit copy that Apex would have made of it.
  DType chosen = boolean;
  for (const Tensor& input : inputs) {
    if (input.defined()) chosen = promote(chosen, input.impl().is_parameter ? low : input.dtype());
  }
  return chosen;
}

}  // namespace detail

amp::Autocast::Autocast(DType dtype, const AutocastOptions& options)
    : outer_(detail::context().cast_hook), was_in_autocast_(detail::context().in_autocast) {
  require(is_16_bit(dtype) || dtype == float32, "Autocast: the dtype must be float16, bfloat16 or float32, got {}",
          dtype);
  const detail::TableHook* outer = detail::TableHook::from(outer_.get());
  detail::context().cast_hook = std::make_shared<detail::TableHook>(
      dtype, options.enabled, options.policy.value_or(outer != nullptr ? outer->policy : Policy()));
  detail::context().in_autocast = true;
}

amp::Autocast::~Autocast() {
  detail::context().cast_hook = std::move(outer_);
  detail::context().in_autocast = was_in_autocast_;
}

}  // namespace halfstep
