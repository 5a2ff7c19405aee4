// state.safetensors: all that a resume needs, in one file, so that it is replaced whole or not at all.
//
//   run                             JSON, as bytes: the format's version, the settings and the progress
//   model.*, optimizer.*, amp.*     each one's state_dict, less the weights that LoRA has frozen
//   file.*                          the bytes of config.json and the other files beside the weights
//
// It holds no clock time and no path of the run's own, so a run that was resumed ends with an unbroken one's bytes.
#pragma once

#include <filesystem>

#include "halfstep/apps/train/fit.h"
#include "halfstep/apps/train/run/run_format.h"

namespace halfstep::train {

/// The position in the data follows from the step.
struct Progress {
  std::int64_t step = 0;
  std::int64_t skipped = 0;

  std::int64_t validated_step = 0;
  Validation validation = {};
  /// 0 until a validation loss is finite.
  std::int64_t best_step = 0;
  double best_loss = 0;
  /// More is better.
  double best_merit = 0;
  /// Validations since then.
  std::int64_t stale = 0;
  std::optional<Validation> before = {};
  /// Set once a batch has not fitted in memory: the most examples at a time.
  std::optional<std::int64_t> split_batch = {};
};

/// What is saved, besides the progress and the thread's generator.
struct SavedRun {
  void save(const std::filesystem::path& file, const Progress& progress, const Files& files) const;
  /// It throws, and says what changed, if the file has other settings or is for another model.
  Progress load(const std::filesystem::path& file) const;

  nn::Module& model;
  optim::Optimizer& optimizer;
  const amp::MixedPrecision& amp;
  Settings settings;
};

/// Writes a model's tensors, or only its adapter's, under the name that others look for.
void save_weights(const std::filesystem::path& folder, const StateDict& tensors, bool is_adapter);

/// Its loss, measures and number of examples.
Json score_of(const Validation& validation);

}  // namespace halfstep::train
