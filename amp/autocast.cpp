#include "halfstep/amp/autocast.h"

#include "halfstep/amp/dispatch_table.h"
#include "halfstep/amp/table_hook.h"
#include "halfstep/core/check.h"

namespace halfstep {
namespace detail {

amp::Rule TableHook::rule_for(Op op) const {
  if (!enabled || policy.level() == 0) return Rule::as_given;
  if (low == float32 && !only_moves(op)) return Rule::fp32;
  return policy.rule_for(op, module_path());
}

std::optional<DType> TableHook::choose(Op op, std::span<const Tensor> inputs, DType widest) const {
  switch (rule_for(op)) {
    case Rule::low: return low;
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

amp::Autocast::Autocast(DType dtype, const AutocastOptions& options) : outer_(detail::context().cast_hook) {
  require(is_16_bit(dtype) || dtype == float32, "Autocast: the dtype must be float16, bfloat16 or float32, got {}",
          dtype);
  const detail::TableHook* outer = detail::TableHook::from(outer_.get());
  detail::context().cast_hook = std::make_shared<detail::TableHook>(
      dtype, options.enabled, options.policy.value_or(outer != nullptr ? outer->policy : Policy()));
}

amp::Autocast::~Autocast() { detail::context().cast_hook = std::move(outer_); }

}  // namespace halfstep
