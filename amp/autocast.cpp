#include "halfstep/amp/autocast.h"

#include <algorithm>

#include "halfstep/amp/dispatch_table.h"
#include "halfstep/core/check.h"
#include "halfstep/core/glob.h"

namespace halfstep::amp {
namespace {

using detail::context;

struct TableHook final : detail::CastHook {
  TableHook(DType low, bool enabled, Policy policy) : low(low), enabled(enabled), policy(std::move(policy)) {}

  std::optional<DType> choose(detail::Op op, DType widest) const override {
    if (!enabled) return std::nullopt;
    switch (detail::rule_of(op)) {
      case detail::Rule::low: return context().scope && policy.keeps_fp32(context().scope->path) ? float32 : low;
      case detail::Rule::fp32: return float32;
      case detail::Rule::widest: return widest;
      case detail::Rule::as_given: break;
    }
    return std::nullopt;
  }

  DType low;
  bool enabled;
  Policy policy;
};

}  // namespace

Policy& Policy::keep_fp32(const std::string& glob) {
  fp32_globs_.push_back(glob);
  return *this;
}

bool Policy::keeps_fp32(const std::string& module_path) const {
  return std::ranges::any_of(fp32_globs_,
                             [&](const std::string& glob) { return detail::glob_covers(glob, module_path); });
}

Autocast::Autocast(DType dtype, const AutocastOptions& options) : outer_(context().cast_hook) {
  require(is_16_bit(dtype) || dtype == float32, "Autocast: the dtype must be float16, bfloat16 or float32, got {}",
          dtype);
  const auto* outer = dynamic_cast<const TableHook*>(outer_.get());
  context().cast_hook = std::make_shared<TableHook>(
      dtype, options.enabled, options.policy.value_or(outer != nullptr ? outer->policy : Policy()));
}

Autocast::~Autocast() { context().cast_hook = std::move(outer_); }

}  // namespace halfstep::amp
