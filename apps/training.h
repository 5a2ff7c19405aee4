// The one training loop, for every model.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "halfstep/apps/commands.h"
#include "halfstep/apps/setup.h"

namespace halfstep::app {

/// Positions among a task's training examples.
using Examples = std::span<const std::int64_t>;

/// A model with its data.
class Task {
 public:
  virtual ~Task() = default;

  virtual nn::Module& model() = 0;
  virtual std::int64_t training_examples() const = 0;

  /// The mean loss over `count_terms(examples)` terms.
  virtual Tensor loss(Examples examples) = 0;
  /// Images or target tokens. Micro-batches are weighted by it.
  virtual std::int64_t count_terms(Examples examples) const = 0;

  /// Scores the validation data: `loss`, `examples` and the task's own measures.
  virtual Json validate() = 0;
  /// What config.json must remember beside the weights.
  virtual Json config() const = 0;
};

/// What a model's command chooses where the flags are silent.
struct TrainingDefaults {
  std::string model_name;
  /// What an example is called in the progress line.
  std::string unit;
  std::int64_t batch;
  std::int64_t epochs;
  OptimizerDefaults optimizer;
};

Output train(Task& task, Device device, const Flags& flags, const TrainingDefaults& defaults);

/// A score in words.
std::string describe_score(const Json& score);

/// A permutation that depends only on the seed and on `purpose`, and draws none of the thread's random numbers.
std::vector<std::int64_t> seeded_order(std::int64_t count, std::uint64_t seed, std::uint64_t purpose);

/// Calls `use` on each run of up to `size` examples.
template <class Use>
void for_each_batch(Examples examples, std::int64_t size, const Use& use) {
  for (std::size_t at = 0; at < examples.size(); at += size) {
    use(examples.subspan(at, std::min<std::size_t>(size, examples.size() - at)));
  }
}

}  // namespace halfstep::app
