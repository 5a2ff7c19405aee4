// The one training loop, for every model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "halfstep/apps/commands.h"
#include "halfstep/apps/order.h"
#include "halfstep/apps/setup.h"

namespace halfstep::app {

/// A model with its data.
class Task {
 public:
  virtual ~Task() = default;

  virtual nn::Module& model() = 0;
  virtual std::int64_t training_examples() const = 0;
  /// Examples of like length are batched together.
  virtual std::int64_t length_of(std::int64_t /*example*/) const { return 0; }

  /// The mean loss over `count_terms(examples)` terms.
  virtual Tensor loss(Examples examples) = 0;
  /// Images or target tokens. Micro-batches are weighted by it.
  virtual std::int64_t count_terms(Examples examples) const = 0;

  /// Scores the validation data: `loss`, `examples` and the task's own measures.
  virtual Json validate() = 0;
  /// A few `{source, target, output}` that show what the model does now.
  virtual Json samples() { return Json::array(); }

  /// What config.json must remember beside the weights.
  virtual Json config() const = 0;
  virtual void save_beside_weights(const std::filesystem::path& /*folder*/) const {}
};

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

Output train(Task& task, Device device, const Flags& flags, const TrainingDefaults& defaults);

/// A score in words.
std::string describe_score(const Json& score);

}  // namespace halfstep::app
