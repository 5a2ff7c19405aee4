// What an Autocast installs: the answer to autograd's question of which dtype an op should run in.
#pragma once

#include <string>
#include <unordered_set>

#include "halfstep/amp/autocast/autocast.h"

namespace halfstep::detail {

struct TableHook final : CastHook {
  TableHook(DType low, bool enabled, amp::Policy policy) : low(low), enabled(enabled), policy(std::move(policy)) {}

  /// The one that `hook` points to, or null.
  static const TableHook* from(const CastHook* hook) { return dynamic_cast<const TableHook*>(hook); }

  /// For an op of the module that is running.
  amp::Rule rule_for(Op op) const;
  std::optional<DType> choose(Op op, std::span<const Tensor> inputs, DType widest) const override;

  /// A module that is entered by `forward` and not called never enters its path, so `keep_fp32` misses its ops. This
  /// throws if that has happened. A layer with no parts leaves no sign of having run; `all_ran` says that it has.
  void require_followed(bool all_ran) const;

  DType low;
  bool enabled;
  amp::Policy policy;
  // What `require_followed` goes by: the outermost module that has run, and the parameters that were read as 16 bits.
  mutable std::weak_ptr<const ModuleTree> latest_root;
  mutable std::unordered_set<const TensorImpl*> narrowed;
};

/// Every op in FP32, even under an Autocast that is opened later and inherits this one's policy.
[[nodiscard]] inline amp::Autocast all_in_fp32(const std::shared_ptr<const ModuleTree>& model) {
  return amp::Autocast(float32, {.policy = amp::Policy().for_model(model).keep_fp32("*")});
}

}  // namespace halfstep::detail
