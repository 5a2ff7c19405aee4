// The batches of a run, in order. While the model trains on one, another thread loads the next.
#pragma once

#include <future>
#include <optional>
#include <vector>

#include "halfstep/apps/task.h"

namespace halfstep::app {

struct FeedOptions {
  std::int64_t batch;
  std::int64_t accumulate;
  /// Without one, the data keeps its order.
  std::optional<std::uint64_t> seed;
};

/// Steps count from 0, and run on through the epochs. Ranks divide each micro-batch among them.
class Feed {
 public:
  Feed(const Task& task, const FeedOptions& options) : task_(task), options_(options) {}

  std::int64_t epoch_steps() const { return (task_.training_examples() + window() - 1) / window(); }
  /// Those of all ranks. Valid until a step of another epoch is asked for.
  Examples examples(std::int64_t step);
  /// This rank's micro-batches, of which it may have none.
  std::vector<Examples> own_batches(std::int64_t step);
  /// Each one's share of the step's terms, times the number of ranks, whose mean is taken.
  std::vector<double> weights(std::int64_t step);
  Batch batch(std::int64_t step, std::int64_t micro_batch);

  /// Until the thread is idle, and so allocates nothing.
  void wait() const;
  /// In `batch`, so far.
  double seconds_waited() const { return waited_; }

 private:
  using Place = std::pair<std::int64_t, std::int64_t>;

  std::int64_t window() const { return options_.batch * options_.accumulate; }
  void start_loading(Place place);

  const Task& task_;
  FeedOptions options_;
  std::int64_t epoch_ = -1;
  Order order_;
  std::optional<Place> loading_;
  std::future<Batch> loaded_;
  double waited_ = 0;
};

}  // namespace halfstep::app
