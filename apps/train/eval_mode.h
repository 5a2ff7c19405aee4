#pragma once

#include <vector>

#include "halfstep/amp/module_tree.h"
#include "halfstep/nn/module.h"

namespace halfstep::train {

/// Afterwards each module has its own mode back, so a part that is kept in eval mode stays so.
class EvalMode {
 public:
  explicit EvalMode(nn::Module& model) {
    for_each_module(*model.tree(), [&](const std::string& /*path*/, detail::ModuleTree& module) {
      if (module.training) were_training_.push_back(&module);
    });
    model.eval();
  }
  EvalMode(const EvalMode&) = delete;
  EvalMode& operator=(const EvalMode&) = delete;
  ~EvalMode() {
    for (detail::ModuleTree* module : were_training_) set_training(*module, true);
  }

 private:
  std::vector<detail::ModuleTree*> were_training_;
};

}  // namespace halfstep::train
