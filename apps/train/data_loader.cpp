#include "halfstep/apps/train/data_loader.h"

#include <algorithm>
#include <numeric>

#include "halfstep/apps/train/stopwatch.h"
#include "halfstep/autograd/context.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/core/check.h"

namespace halfstep::train {

Examples seeded_order(std::int64_t count, std::uint64_t seed, std::uint64_t purpose) {
  const detail::RngGuard guard;
  // No run draws 2^63 numbers, so the upper half of the seed's sequence is free.
  set_rng_state({.seed = seed, .offset = (std::uint64_t{1} << 63) + purpose * static_cast<std::uint64_t>(count)});
  return randperm(count).to_vector<std::int64_t>();
}

// Sorting by length within pools, and not over the whole set, keeps the company of each example changing.
Examples DataLoader::epoch_order(std::int64_t epoch) const {
  constexpr std::int64_t steps_in_pool = 50;
  if (!options_.shuffle) return arange(data_.size).to_vector<std::int64_t>();
  Examples pooled = seeded_order(data_.size, options_.seed, 1 + epoch);
  const std::int64_t whole_steps = data_.size / window();
  for (std::int64_t step = 0; data_.length && step < whole_steps; step += steps_in_pool) {
    std::ranges::stable_sort(pooled.begin() + step * window(),
                             pooled.begin() + std::min(step + steps_in_pool, whole_steps) * window(), {}, data_.length);
  }
  Examples order = pooled;
  auto next = order.begin();
  for (const std::int64_t step : seeded_order(whole_steps, ~options_.seed, epoch)) {
    next = std::copy_n(pooled.begin() + step * window(), window(), next);
  }
  return order;
}

Examples DataLoader::examples(std::int64_t step) {
  if (const std::int64_t epoch = step / epoch_steps(); epoch_ != epoch) {
    order_ = epoch_order(epoch);
    epoch_ = epoch;
  }
  const std::int64_t first = step % epoch_steps() * window();
  return {order_.begin() + first, order_.begin() + std::min(first + window(), data_.size)};
}

std::vector<Examples> DataLoader::own_batches(std::int64_t step) {
  const Examples all = examples(step);
  std::vector<Examples> batches;
  for (std::int64_t first = 0; first < std::ssize(all); first += options_.batch) {
    const optim::Part part = world_.part_of(std::min(options_.batch, std::ssize(all) - first));
    const auto start = all.begin() + first + part.start;
    if (part.length > 0) batches.emplace_back(start, start + part.length);
  }
  return batches;
}

double DataLoader::count_terms(const Examples& examples) const {
  double terms = 0;
  for (const std::int64_t example : examples) terms += data_.terms ? static_cast<double>(data_.terms(example)) : 1;
  return terms;
}

double DataLoader::weight_of(const Examples& some, std::int64_t step) {
  return count_terms(some) * world_.size() / std::max(count_terms(examples(step)), 1.0);
}

Batch DataLoader::load(const Examples& examples, Place place) const {
  const detail::ContextGuard plain({.recording = false});
  const detail::RngGuard guard;
  // Each batch of each rank has 2^28 blocks of a sequence that nothing else uses.
  const std::uint64_t number = (place.first * options_.accumulate + place.second) * world_.size() + world_.rank();
  set_rng_state({.seed = options_.seed ^ 0x5851F42D4C957F2D, .offset = number << 28});
  Batch batch = data_.load(examples, place.first / epoch_steps());
  const Tensor* first = nullptr;
  for (const Tensor& tensor : batch) {
    require(tensor.defined(), "fit: tensor {} of the dataset's batch is undefined", &tensor - batch.data());
    if (tensor.dim() == 0) continue;
    if (first == nullptr) first = &tensor;
    require(
        tensor.size(0) == first->size(0),
        "fit: the tensors of a batch differ in length: for {} examples, the dataset gave shapes {} and {}. The first "
        "dimension must count the examples.",
        examples.size(), first->shape(), tensor.shape());
  }
  return batch;
}

void DataLoader::start_loading(Place place) {
  wait();
  loading_.reset();
  const std::vector<Examples> batches = place.first < end_ ? own_batches(place.first) : std::vector<Examples>();
  if (batches.empty()) return;
  loaded_ = std::async(std::launch::async, &DataLoader::load, this, batches[place.second], place);
  loading_ = place;
}

// A step that is run again asks out of turn, and waits.
Batch DataLoader::batch(std::int64_t step, std::int64_t micro_batch) {
  const Stopwatch watch;
  if (loading_ != Place(step, micro_batch)) start_loading({step, micro_batch});
  loading_.reset();
  Batch batch = loaded_.get();
  const bool is_last = micro_batch + 1 == std::ssize(own_batches(step));
  start_loading(is_last ? Place(step + 1, 0) : Place(step, micro_batch + 1));
  waited_ += watch.seconds();
  return batch;
}

Batch DataLoader::load_now(const Examples& examples, std::int64_t step) const {
  wait();
  return load(examples, {step, 0});
}

void DataLoader::wait() const {
  if (loaded_.valid()) loaded_.wait();
}

}  // namespace halfstep::train
