// A whole training step that mends an overflow and tries again. A step that goes well pays for nothing here but a look
// at its verdict: one that does not is skipped whole, so there is nothing to undo.
#include <cmath>

#include "halfstep/amp/mender.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::optim {
namespace {

using namespace detail;

/// Whether a skipped step is more than the search for a loss scale.
bool needs_explaining(const kernels::StepState& step, const Scaler& scaler) {
  if (step.trouble == kernels::trouble::forward) return true;
  return !std::isfinite(step.grad_norm) && step.scale <= std::max(1.0, scaler.options().min_scale);
}

}  // namespace

MendedStep Optimizer::step(const amp::MixedPrecision& amp, const std::function<Tensor()>& loss_of) {
  return step(amp, {1}, [&](std::size_t /*only*/) { return loss_of(); });
}

MendedStep Optimizer::step(const amp::MixedPrecision& amp, const std::vector<double>& weights,
                           const std::function<Tensor(std::size_t)>& loss_of) {
  require(!weights.empty(), "step: needs the weight of at least one micro-batch");
  if (&core_->scaler.impl() != &amp.scaler().impl()) set_scaler(amp.scaler());
  Mender& mender = amp.impl();
  Scaler& scaler = core_->scaler.impl();
  const RngState start = rng_state();
  const double first_scale = mender.good_scale.value_or(scaler.options().init_scale);

  for (bool is_retry = false;; is_retry = true) {
    Postponed side_effects;
    Tensor total;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const amp::Autocast autocast = amp.autocast();
      const Tensor loss = loss_of(i);
      backward(loss, {.weight = weights[i], .last = i + 1 == weights.size()});
      const Tensor share = weights[i] * cast(detach(loss), widened(loss.dtype()));
      total = total.defined() ? total + share : share;
    }
    mender.note_loss(total);
    const StepResult result = step();
    const kernels::StepState& verdict = core_->latest->get();

    if (!result.applied() && !is_retry && needs_explaining(verdict, scaler) && mender.mend({start, weights, loss_of})) {
      set_rng_state(start);
      continue;
    }
    // The steps before this one lowered the scale in vain, and it would take thousands of steps to grow back.
    if (is_retry && verdict.scale <= 1 && first_scale > verdict.scale && scaler.enabled())
      scaler.set_scale(first_scale);
    if (result.applied() && !is_retry) mender.good_scale = verdict.scale;
    side_effects.run();
    return {result, total};
  }
}

}  // namespace halfstep::optim
