#pragma once

#include <unordered_map>
#include <vector>

#include "halfstep/optim/optimizer_core.h"

namespace halfstep::detail {

/// The trainable parameters of the optimizers that share a backward pass, each once.
class Targets {
 public:
  void add(const OptimizerCore& core) {
    for (const Slot& slot : core.slots) {
      const Tensor& p = slot.parameter;
      if (p.requires_grad() && index_.emplace(&p.impl(), list_.size()).second) list_.push_back(p);
    }
  }

  const std::vector<Tensor>& list() const { return list_; }

  /// Of `gradients`, which has one for each target, those of each of an optimizer's slots.
  std::vector<Tensor> share_of(const OptimizerCore& core, const std::vector<Tensor>& gradients) const {
    std::vector<Tensor> share;
    for (const Slot& slot : core.slots) {
      const auto found = index_.find(&slot.parameter.impl());
      share.push_back(found != index_.end() ? gradients[found->second] : Tensor());
    }
    return share;
  }

 private:
  std::vector<Tensor> list_;
  std::unordered_map<const TensorImpl*, std::size_t> index_;
};

}  // namespace halfstep::detail
