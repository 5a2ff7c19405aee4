#include "halfstep/optim/schedules.h"

#include <cmath>
#include <numbers>

#include "halfstep/core/check.h"

namespace halfstep::optim {
namespace {

double ratio(std::int64_t a, std::int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

Schedule after_warmup(std::int64_t warmup, Schedule rest) {
  require(warmup >= 0, "schedule: the warm-up must be 0 steps or more, got {}", warmup);
  return [warmup, rest = std::move(rest)](std::int64_t step) {
    return step < warmup ? ratio(step + 1, warmup) : rest(step);
  };
}

/// `curve` maps progress after the warm-up, from 0 to 1, to a factor.
Schedule decay(std::int64_t total, std::int64_t warmup, double (*curve)(double)) {
  require(total > 0, "schedule: the total must be above 0 steps, got {}", total);
  return after_warmup(
      warmup, [=](std::int64_t step) { return curve(step < total ? ratio(step - warmup, total - warmup) : 1); });
}

}  // namespace

Schedule constant_schedule(std::int64_t warmup) {
  return after_warmup(warmup, [](std::int64_t /*step*/) { return 1.0; });
}

Schedule linear_schedule(std::int64_t total, std::int64_t warmup) {
  return decay(total, warmup, [](double progress) { return 1 - progress; });
}

Schedule cosine_schedule(std::int64_t total, std::int64_t warmup) {
  return decay(total, warmup, [](double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; });
}

Schedule step_schedule(std::int64_t period, double gamma, std::int64_t warmup) {
  require(period > 0 && gamma >= 0, "step_schedule: needs a period above 0 and a gamma of 0 or more, got {} and {}",
          period, gamma);
  return after_warmup(warmup, [=](std::int64_t step) { return std::pow(gamma, std::floor(ratio(step, period))); });
}

}  // namespace halfstep::optim
