#pragma once

#include <utility>
#include <vector>

#include "halfstep/amp/scaling/scaler.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/ops/cast.h"

namespace halfstep::detail {

/// Makes a pass's gradients true-valued while it runs, a few at a time. To wait for its end would be to hold them all
/// twice, scaled in 16 bits and unscaled in FP32.
class Unscaler {
 public:
  /// `overflowed` may be null.
  Unscaler(const Pass& pass, const ScaledRun& run, Tensor inverse, double* overflowed)
      : pass_(pass), run_(run), inverse_(std::move(inverse)), overflowed_(overflowed) {}

  void add(std::size_t target, Tensor scaled) {
    // The CPU takes them while they are in its cache. A GPU takes more, to save launches.
    const std::int64_t enough = inverse_.device().is_cpu() ? 1 << 18 : 1 << 23;
    elements_ += scaled.numel();
    waiting_[target] = to(std::exchange(scaled, {}), inverse_.device());
    if (elements_ >= enough) flush();
  }

  void flush() {
    tidy_gradients(pass_, waiting_, inverse_, overflowed_, run_.lean);
    for (std::size_t i = 0; i < waiting_.size(); ++i) {
      if (!waiting_[i].defined()) continue;
      done_[i] = to(std::exchange(waiting_[i], {}), pass_.targets()[i].node->outputs[0].device);
      if (run_.on_unscaled) run_.on_unscaled(i, done_[i]);
    }
    elements_ = 0;
  }

  /// `rest` has those that the pass did not hand over.
  std::vector<Tensor> finish(std::vector<Tensor> rest) {
    for (std::size_t i = 0; i < rest.size(); ++i) {
      if (rest[i].defined()) add(i, std::move(rest[i]));
    }
    flush();
    return std::move(done_);
  }

 private:
  const Pass& pass_;
  const ScaledRun& run_;
  Tensor inverse_;
  double* overflowed_;
  std::vector<Tensor> waiting_{pass_.targets().size()};
  std::vector<Tensor> done_{pass_.targets().size()};
  std::int64_t elements_ = 0;
};

}  // namespace halfstep::detail
