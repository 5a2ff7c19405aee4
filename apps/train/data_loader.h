// The batches of a run, in order. While the model trains on one, another thread loads the next. The order depends only
// on the seed and the epoch, so a run can pick it up anywhere.
#pragma once

#include <future>
#include <optional>
#include <vector>

#include "halfstep/apps/train/dataset.h"
#include "halfstep/optim/distributed/world.h"

namespace halfstep::train {

/// A permutation that depends only on the seed and on `purpose`, and draws none of the thread's random numbers.
Examples seeded_order(std::int64_t count, std::uint64_t seed, std::uint64_t purpose);

struct LoaderOptions {
  std::int64_t batch;
  std::int64_t accumulate;
  bool shuffle;
  std::uint64_t seed;
};

/// Steps count from 0, and run on through the epochs. Ranks divide each micro-batch among them.
class DataLoader {
 public:
  /// It loads nothing for steps from `end` on.
  DataLoader(const Dataset& data, const LoaderOptions& options, std::int64_t end)
      : data_(data), options_(options), end_(end) {}

  std::int64_t epoch_steps() const { return (data_.size + window() - 1) / window(); }
  /// Those of all ranks.
  Examples examples(std::int64_t step);
  /// This rank's micro-batches, of which it may have none.
  std::vector<Examples> own_batches(std::int64_t step);
  double count_terms(const Examples& examples) const;
  /// Their share of the step's terms, times the number of ranks, whose mean is taken.
  double weight_of(const Examples& some, std::int64_t step);

  Batch batch(std::int64_t step, std::int64_t micro_batch);
  /// Any examples, out of turn. No other thread allocates afterwards.
  Batch load_now(const Examples& examples, std::int64_t step) const;

  /// Until the thread is idle.
  void wait() const;
  /// In `batch`, so far.
  double seconds_waited() const { return waited_; }

 private:
  using Place = std::pair<std::int64_t, std::int64_t>;

  std::int64_t window() const { return options_.batch * options_.accumulate; }
  Examples epoch_order(std::int64_t epoch) const;
  Batch load(const Examples& examples, Place place) const;
  void start_loading(Place place);

  const Dataset& data_;
  LoaderOptions options_;
  std::int64_t end_;
  optim::World world_ = optim::World::join();
  std::int64_t epoch_ = -1;
  Examples order_;
  std::optional<Place> loading_;
  double waited_ = 0;
  std::future<Batch> loaded_;
};

}  // namespace halfstep::train
