// What an Autocast installs: the answer to autograd's question of which dtype an op should run in.
#pragma once

#include <string>

#include "halfstep/amp/policy.h"

namespace halfstep::detail {

struct TableHook final : CastHook {
  TableHook(DType low, bool enabled, amp::Policy policy) : low(low), enabled(enabled), policy(std::move(policy)) {}

  /// The one that `hook` points to, or null.
  static const TableHook* from(const CastHook* hook) { return dynamic_cast<const TableHook*>(hook); }

  /// For an op of the module that is running.
  amp::Rule rule_for(Op op) const;
  std::optional<DType> choose(Op op, std::span<const Tensor> inputs, DType widest) const override;

  DType low;
  bool enabled;
  amp::Policy policy;
};

}  // namespace halfstep::detail
