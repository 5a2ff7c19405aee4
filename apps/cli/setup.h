// From flags to the library's objects.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "halfstep/apps/cli/commands.h"
#include "halfstep/halfstep.h"

namespace halfstep::app {

Device choose_device(const std::string& name);

/// What suits a model, for when the flags are silent.
struct OptimizerDefaults {
  double lr;
  double weight_decay;
  std::int64_t block_size = 1;
};

std::unique_ptr<optim::Optimizer> make_optimizer(const OptimizerFlags& flags, const OptimizerDefaults& defaults,
                                                 const nn::Module& model, const amp::GradScaler& scaler);

}  // namespace halfstep::app
