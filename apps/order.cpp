#include "halfstep/apps/order.h"

#include <algorithm>
#include <numeric>

#include "halfstep/autograd/ops/factories.h"
#include "halfstep/core/check.h"
#include "halfstep/core/random.h"

namespace halfstep::app {
namespace {

/// A permutation that depends only on the seed and on `purpose`, and draws none of the thread's random numbers.
Order seeded_order(std::int64_t count, std::uint64_t seed, std::uint64_t purpose) {
  const detail::RngGuard guard;
  // No run draws 2^63 numbers, so the upper half of the seed's sequence is free.
  set_rng_state({.seed = seed, .offset = (std::uint64_t{1} << 63) + purpose * static_cast<std::uint64_t>(count)});
  return randperm(count).to_vector<std::int64_t>();
}

}  // namespace

Order plain_order(std::int64_t count) {
  Order order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// Sorting within pools, and not over the whole set, keeps the company of each example changing.
Order epoch_order(std::int64_t count, std::uint64_t seed, std::int64_t epoch, std::int64_t window,
                  const LengthOf& length_of) {
  constexpr std::int64_t steps_in_pool = 50;
  Order pooled = seeded_order(count, seed, 1 + epoch);
  const std::int64_t whole_steps = count / window;
  for (std::int64_t step = 0; step < whole_steps; step += steps_in_pool) {
    std::ranges::stable_sort(pooled.begin() + step * window,
                             pooled.begin() + std::min(step + steps_in_pool, whole_steps) * window, {}, length_of);
  }
  Order order = pooled;
  auto next = order.begin();
  for (const std::int64_t step : seeded_order(whole_steps, ~seed, epoch)) {
    next = std::copy_n(pooled.begin() + step * window, window, next);
  }
  return order;
}

Order by_length(Order examples, const LengthOf& length_of) {
  std::ranges::stable_sort(examples, std::greater(), length_of);
  return examples;
}

Split hold_out(std::int64_t count, std::uint64_t seed, const std::string& name) {
  require(count >= 2, "{}: a single example cannot serve both training and validation. Add more, or give --valid.",
          name);
  const Order order = seeded_order(count, seed, 0);
  const auto border = order.begin() + std::max<std::int64_t>(count / 10, 1);
  Split split{{border, order.end()}, {order.begin(), border}};
  std::ranges::sort(split.train);
  return split;
}

}  // namespace halfstep::app
