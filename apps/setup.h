// From flags to the library's objects.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "halfstep/apps/commands.h"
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

optim::StepGraphOptions graph_options(const Flags& flags);

optim::Schedule make_schedule(const Flags& flags, std::int64_t steps);

/// What decides a run's weights, besides its task and precision. A resumed run must have the same. The keys are flags.
Json training_settings(const Flags& flags, const OptimizerDefaults& defaults, std::int64_t batch, std::int64_t steps);

}  // namespace halfstep::app
