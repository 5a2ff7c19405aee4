// From the flags of a `train` command to `fit`, and from its result to the command's output.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "halfstep/apps/cli/data_summary.h"
#include "halfstep/apps/cli/setup.h"

namespace halfstep::app {

/// What a model's command has to train, and what it chooses where the flags are silent.
struct Training {
  nn::Module& model;
  train::LossOf loss;
  train::Dataset data;
  DataSummary summary;
  std::function<train::Validation(const amp::MixedPrecision&)> validate;
  OptimizerDefaults optimizer;
  /// With its batch, length, names and own settings.
  train::FitOptions options;
  Json config;
  /// What the run that made its weights promoted.
  std::vector<std::string> promoted;
  /// A few that show what the model does before training.
  std::function<std::vector<train::Sample>(const amp::MixedPrecision&)> samples = {};
};

train::RunFolder claim_folder(const Flags& flags, const std::string& model);

/// --weights or, for a resumed run, its own folder, so that it does not depend on the first ones still being there.
std::string weights_to_load(const Flags& flags, const train::RunFolder& folder);

/// For `eval` with no --data: `found` describes the validation data that the run's flags lead to today.
void require_own_validation(const Flags& run, const std::string& found);

/// Runs store a value in this form, so it can never change.
train::Setting setting(const std::string& label, const Json& value);

Output run_training(Training training, const train::RunFolder& folder, const Flags& flags, Device device);

/// What `eval` prints.
Output output_of(const train::Validation& validation, const DataSummary& data, const Flags& flags);

}  // namespace halfstep::app
