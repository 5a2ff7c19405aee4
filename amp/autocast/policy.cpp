#include "halfstep/amp/autocast/policy.h"

#include <algorithm>

#include "halfstep/amp/autocast/dispatch_table.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/glob.h"

namespace halfstep::amp {
namespace {

using detail::Op;

Op op_named(const char* caller, const std::string& name) {
  const std::optional<Op> op = detail::find_op(name);
  if (!op) fail("{}: no op is called '{}'. {}", caller, name, detail::nearest_names(name, detail::op_names()));
  require(!detail::only_moves(*op), "{}: {} only moves values, and keeps their dtype. Name the op that computes them.",
          caller, name);
  require(!detail::is_only_in_backward(*op),
          "{}: only backward passes run {}, and they follow the forward pass's dtypes, so this would do nothing. Name "
          "the op whose gradient it is.",
          caller, name);
  return *op;
}

/// Users call rms_norm, which has a second row for when it feeds a matmul.
bool is_named_by(Op op, Op name) { return op == name || (op == Op::rms_norm_for_matmul && name == Op::rms_norm); }

}  // namespace

std::string to_string(Rule rule) {
  constexpr std::array names = {"16-bit", "FP32", "widest", "as given"};
  return names.at(static_cast<std::size_t>(rule));
}

Policy Policy::opt_level(const std::string& level) {
  const bool ends_well = level.size() == 2 && level[1] >= '0' && level[1] <= '3';
  if (!ends_well || level[0] != 'O') {
    fail("the level must be O0, O1, O2 or O3, got '{}'{}", level,
         ends_well ? fmt::format(". Did you mean O{}, with the capital letter O?", level[1]) : "");
  }
  Policy policy;
  policy.level_ = level[1] - '0';
  return policy;
}

Policy& Policy::keep_fp32(const std::string& glob) {
  const std::size_t colon = glob.rfind(':');
  kept_.push_back({glob.substr(0, colon), colon == std::string::npos
                                              ? std::nullopt
                                              : std::optional(op_named("keep_fp32", glob.substr(colon + 1)))});
  return *this;
}

Policy& Policy::set_rule(const std::string& op, Rule rule) {
  rules_[op_named("set_rule", op)] = rule;
  return *this;
}

bool Policy::Kept::covers(const std::string& module) const {
  return op ? detail::glob_matches(glob, module) : detail::glob_covers(glob, module);
}

void Policy::check(const std::vector<std::string>& module_names) const {
  for (const Kept& kept : kept_) {
    const auto covers = [&](const std::string& name) { return kept.covers(name); };
    if (((kept.op || !kept.glob.empty()) && covers("")) || std::ranges::any_of(module_names, covers)) continue;
    fail("keep_fp32: '{}' matches no module. {}", kept.glob, detail::nearest_names(kept.glob, module_names));
  }
}

bool Policy::keeps_fp32(Op op, const std::string& module) const {
  return std::ranges::any_of(
      kept_, [&](const Kept& kept) { return is_named_by(op, kept.op.value_or(op)) && kept.covers(module); });
}

bool Policy::names(const std::string& module) const {
  return std::ranges::any_of(kept_, [&](const Kept& kept) { return kept.covers(module); });
}

Policy Policy::for_model(const std::shared_ptr<const detail::ModuleTree>& model) const {
  Policy policy = *this;
  policy.model_ = model;
  return policy;
}

Rule Policy::rule_for(Op op, const std::string& module) const {
  if (level_ == 0 || detail::only_moves(op)) return Rule::as_given;
  if (keeps_fp32(op, module)) return Rule::fp32;
  if (const auto found = rules_.find(op); found != rules_.end()) return found->second;
  for (const auto& [named, rule] : rules_) {
    if (is_named_by(op, named)) return rule;
  }
  const Rule rule = detail::rule_of(op);
  if (!detail::is_built_in(op)) return rule;  // Its kernel may take nothing else.
  return rule == Rule::fp32 && level_ >= (detail::is_loss(op) ? 3 : 2) ? Rule::low : rule;
}

}  // namespace halfstep::amp
