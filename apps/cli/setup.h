// From flags to the library's objects.
#pragma once

#include <functional>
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
  double clip = 0;
  std::int64_t update_every = 1;
  double layer_decay = 1;
  /// For that, from a parameter's name: how many stages lie above its own.
  std::function<int(const std::string&)> depth_of = {};
};

/// Fewer examples are seen more often: `for_one` over the root of their number, within the bounds.
std::int64_t epochs_for(std::int64_t examples, double for_one, std::int64_t least, std::int64_t most);

std::unique_ptr<optim::Optimizer> make_optimizer(const OptimizerFlags& flags, const OptimizerDefaults& defaults,
                                                 const nn::Module& model, const amp::GradScaler& scaler);

}  // namespace halfstep::app
