// Each of these rises in a straight line over `warmup` steps, from 1 / warmup to 1, before it does anything else.
#pragma once

#include <cstdint>
#include <functional>

namespace halfstep::optim {

/// The factor on the learning rate after so many applied steps.
using Schedule = std::function<double(std::int64_t step)>;

Schedule constant_schedule(std::int64_t warmup = 0);

// These reach 0 after `total` steps, warm-up included.
Schedule linear_schedule(std::int64_t total, std::int64_t warmup = 0);
Schedule cosine_schedule(std::int64_t total, std::int64_t warmup = 0);

/// Multiplies by `gamma` after each `period` steps.
Schedule step_schedule(std::int64_t period, double gamma = 0.1, std::int64_t warmup = 0);

}  // namespace halfstep::optim
