#pragma once

#include <vector>

#include "halfstep/optim/optimizer_core.h"

namespace halfstep::detail {

/// What backward passes had left in an optimizer before a step began. That is usually nothing, and then costs nothing.
class SavedGradients {
 public:
  explicit SavedGradients(OptimizerCore& core) : core_(core) {
    const auto copy = [](const Tensor& t) { return t.defined() ? copy_of(t, t.dtype()) : t; };
    for (Slot& slot : core.slots) {
      if (!slot.parameter.grad().defined()) continue;
      entries_.push_back({&slot, copy(slot.parameter.grad()), copy(slot.curvature),
                          slot.parameter.impl().edge.node->passes, slot.own_passes});
    }
  }

  void restore() const {
    if (core_.reducer) core_.reducer->end_step();
    for (Slot& slot : core_.slots) slot.drop_gradient();
    for (const Entry& entry : entries_) {
      if (!entry.slot->parameter.requires_grad()) continue;
      Node& leaf = *entry.slot->parameter.impl().edge.node;
      leaf.grad = entry.gradient;
      leaf.passes = entry.passes;
      entry.slot->curvature = entry.curvature;
      entry.slot->own_passes = entry.own_passes;
    }
  }

 private:
  struct Entry {
    Slot* slot;
    Tensor gradient;
    Tensor curvature;
    std::int64_t passes;
    std::int64_t own_passes;
  };

  OptimizerCore& core_;
  std::vector<Entry> entries_;
};

}  // namespace halfstep::detail
