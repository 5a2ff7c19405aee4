// The one training loop, for every model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "halfstep/apps/run_folder.h"
#include "halfstep/apps/setup.h"
#include "halfstep/apps/task.h"

namespace halfstep::app {

/// What a model's command chooses where the flags are silent.
struct TrainingDefaults {
  std::string model_name;
  /// What an example is called in the progress line.
  std::string unit;
  std::int64_t batch;
  std::int64_t epochs;
  OptimizerDefaults optimizer;
  /// In place of `epochs`.
  std::optional<std::int64_t> steps = {};
};

Output train(Task& task, Device device, RunFolder& folder, const Flags& flags, const TrainingDefaults& defaults);

/// A score in words.
std::string describe_score(const Json& score);

}  // namespace halfstep::app
