// state.safetensors: all that a resume needs, in one file, so that it is replaced whole or not at all.
//
//   run                 JSON, as bytes: the format's version, the settings and the progress
//   model.*, optimizer.*, amp.*     each one's state_dict
//
// It holds no clock time and no path of the run's own, so a run that was resumed ends with an unbroken one's bytes.
#pragma once

#include <filesystem>
#include <optional>

#include "halfstep/apps/task.h"

namespace halfstep::app {

/// The position in the data follows from the step.
struct Progress {
  std::int64_t step = 0;
  std::int64_t skipped = 0;
  /// How much of metrics.jsonl belongs to these steps.
  std::int64_t metrics_bytes = 0;

  std::int64_t validated_step = 0;
  Validation validation = {};
  /// 0 until a validation loss is finite.
  std::int64_t best_step = 0;
  double best_loss = 0;
  /// Validations since then.
  std::int64_t stale = 0;
};

/// The objects whose state it holds, besides the thread's generator.
struct Checkpointed {
  nn::Module& model;
  optim::Optimizer& optimizer;
  const amp::MixedPrecision& amp;
};

void save_checkpoint(const std::filesystem::path& file, const Checkpointed& objects, const Json& settings,
                     const Progress& progress);

/// It throws, and says what changed, if the checkpoint has other settings.
Progress load_checkpoint(const std::filesystem::path& file, const Checkpointed& objects, const Json& settings);

}  // namespace halfstep::app
