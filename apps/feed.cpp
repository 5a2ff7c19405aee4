#include "halfstep/apps/feed.h"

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

std::vector<double> Feed::weights(std::int64_t step) {
  const auto terms = static_cast<double>(task_.count_terms(examples(step)));
  std::vector<double> shares;
  for_each_batch(examples(step), options_.batch,
                 [&](Examples batch) { shares.push_back(static_cast<double>(task_.count_terms(batch)) / terms); });
  return shares;
}

void Feed::start_loading(Place place) {
  const Examples rest = examples(place.first).subspan(place.second * options_.batch);
  const Order chosen(rest.begin(), rest.begin() + std::min(options_.batch, std::ssize(rest)));
  loading_ = place;
  loaded_ = std::async(std::launch::async, [this, chosen, epoch = epoch_] { return task_.load(chosen, epoch); });
}

// A step that is replayed asks out of turn, and waits.
Batch Feed::batch(std::int64_t step, std::int64_t micro_batch) {
  const Stopwatch watch;
  if (loading_ != Place(step, micro_batch)) start_loading({step, micro_batch});
  Batch batch = loaded_.get();
  const bool is_last = (micro_batch + 1) * options_.batch >= std::ssize(examples(step));
  start_loading(is_last ? Place(step + 1, 0) : Place(step, micro_batch + 1));
  waited_ += watch.seconds();
  return batch;
}

void Feed::wait() const {
  if (loaded_.valid()) loaded_.wait();
}

}  // namespace halfstep::app
