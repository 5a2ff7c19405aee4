#include "halfstep/apps/feed.h"

#include "halfstep/apps/ranks.h"
#include "halfstep/apps/stopwatch.h"

namespace halfstep::app {

Examples Feed::examples(std::int64_t step) {
  const std::int64_t count = task_.training_examples();
  if (const std::int64_t epoch = step / epoch_steps(); std::exchange(epoch_, epoch) != epoch) {
    order_ = options_.seed ? epoch_order(count, *options_.seed, epoch, window(),
                                         [&](std::int64_t i) { return task_.length_of(i); })
                           : plain_order(count);
  }
  const std::int64_t first = step % epoch_steps() * window();
  return Examples(order_).subspan(first, std::min(window(), count - first));
}

std::vector<Examples> Feed::own_batches(std::int64_t step) {
  std::vector<Examples> batches;
  for_each_batch(examples(step), options_.batch, [&](Examples batch) {
    if (const Examples own = own_part(batch); !own.empty()) batches.push_back(own);
  });
  return batches;
}

std::vector<double> Feed::weights(std::int64_t step) {
  const auto terms = static_cast<double>(task_.count_terms(examples(step)));
  std::vector<double> shares;
  for (const Examples batch : own_batches(step)) {
    shares.push_back(static_cast<double>(task_.count_terms(batch) * world().size()) / terms);
  }
  return shares;
}

void Feed::start_loading(Place place) {
  const std::vector<Examples> batches = own_batches(place.first);
  loading_.reset();
  if (batches.empty()) return;
  const Order chosen(batches[place.second].begin(), batches[place.second].end());
  loaded_ = std::async(std::launch::async, [this, chosen, epoch = epoch_] { return task_.load(chosen, epoch); });
  loading_ = place;
}

// A step that is replayed asks out of turn, and waits.
Batch Feed::batch(std::int64_t step, std::int64_t micro_batch) {
  const Stopwatch watch;
  if (loading_ != Place(step, micro_batch)) start_loading({step, micro_batch});
  Batch batch = loaded_.get();
  const bool is_last = micro_batch + 1 == std::ssize(own_batches(step));
  start_loading(is_last ? Place(step + 1, 0) : Place(step, micro_batch + 1));
  waited_ += watch.seconds();
  return batch;
}

void Feed::wait() const {
  if (loaded_.valid()) loaded_.wait();
}

}  // namespace halfstep::app
