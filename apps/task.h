// What the training loop needs of a model and its data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "halfstep/apps/commands.h"
#include "halfstep/apps/order.h"
#include "halfstep/halfstep.h"

namespace halfstep::app {

struct Batch {
  Tensor inputs;
  Tensor targets;

  Batch on(Device device) const { return {to(inputs, device), to(targets, device)}; }
};

struct Validation {
  /// `loss`, `examples` and the task's own measures.
  Json score;
  /// For the report: `classes` and `confusion`, a list of [true, predicted, count]; or `samples`.
  Json details;
};

class Task {
 public:
  virtual ~Task() = default;

  virtual nn::Module& model() = 0;
  /// What the run that made its weights promoted.
  virtual std::vector<std::string> promoted() const = 0;

  virtual std::int64_t training_examples() const = 0;
  /// Examples of like length are batched together.
  virtual std::int64_t length_of(std::int64_t /*example*/) const { return 0; }
  /// Images or target tokens. Micro-batches are weighted by it.
  virtual std::int64_t count_terms(Examples examples) const = 0;

  /// On the CPU. It runs on another thread while the model trains, and depends on nothing but its arguments.
  virtual Batch load(Examples examples, std::int64_t epoch) const = 0;
  /// The mean over its terms.
  virtual Tensor loss(const Batch& batch) = 0;

  /// Each rank scores its part, and gets the whole result.
  virtual Validation validate(const amp::MixedPrecision& amp) = 0;
  /// A few `{source, target, output}` that show what the model does now.
  virtual Json samples(const amp::MixedPrecision& /*amp*/) { return Json::array(); }

  /// The data, and the task's own flags, which a resumed run must share. The keys are flags.
  virtual Json settings() const = 0;
  /// What config.json must remember beside the weights.
  virtual Json config() const = 0;
  virtual void save_beside_weights(const std::filesystem::path& /*folder*/) const {}
};

}  // namespace halfstep::app
