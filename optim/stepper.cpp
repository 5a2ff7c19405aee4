#include "halfstep/optim/stepper.h"

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/peers.h"

namespace halfstep {
namespace detail {
namespace {

/// What backward passes had left in an optimizer before a step began. That is usually nothing, and then costs nothing.
class SavedGradients {
 public:
  explicit SavedGradients(OptimizerCore& core) : core_(core) {
    const auto copy = [](const Tensor& t) { return t.defined() ? copy_of(t, t.dtype()) : t; };
    for (Slot& slot : core.slots) {
      if (!slot.parameter.grad().defined()) continue;
      entries_.push_back({&slot, copy(slot.parameter.grad()), copy(slot.curvature),
                          slot.parameter.impl().edge.node->passes, slot.own_passes});
    }
  }

  void restore() const {
    if (core_.averager) core_.averager->end_step();
    for (Slot& slot : core_.slots) slot.drop_gradient();
    for (const Entry& entry : entries_) {
      if (!entry.slot->parameter.requires_grad()) continue;
      Node& leaf = *entry.slot->parameter.impl().edge.node;
      leaf.grad = entry.gradient;
      leaf.passes = entry.passes;
      entry.slot->curvature = entry.curvature;
      entry.slot->own_passes = entry.own_passes;
    }
  }

 private:
  struct Entry {
    Slot* slot;
    Tensor gradient;
    Tensor curvature;
    std::int64_t passes;
    std::int64_t own_passes;
  };

  OptimizerCore& core_;
  std::vector<Entry> entries_;
};

}  // namespace

Stepper::Stepper(optim::Optimizer& optimizer, const amp::MixedPrecision& amp) : optimizer_(optimizer), amp_(amp) {
  optimizer.join(amp);
}

void Stepper::issue(const StepWork& work) {
  const SavedGradients before(optimizer_.core());
  try {
    issue_or_throw(work);
  } catch (...) {
    before.restore();
    throw;
  }
}

void Stepper::issue_or_throw(const StepWork& work) {
  amp_.impl().note_weights();
  Postponed side_effects;
  Tensor total = work.weights.empty() ? tensor({0}, {}) : Tensor();
  for (std::size_t i = 0; i < work.weights.size(); ++i) {
    const amp::Autocast autocast = amp_.autocast();
    const Tensor loss = work.result_of(i);
    optimizer_.backward(loss, {.weight = work.weights[i], .last = i + 1 == work.weights.size()});
    const ContextGuard plain({.recording = false});
    const Tensor share = work.weights[i] == 1 ? detach(loss) : work.weights[i] * cast(loss, widened(loss.dtype()));
    total = total.defined() ? total + share : share;
  }
  optimizer_.issue_update(total);
  side_effects.run(optimizer_.core().step.field(offsetof(kernels::StepState, unexplained)));
}

optim::StepResult Stepper::settle(const optim::StepResult& result, const StepWork& work) {
  Mender& mender = amp_.impl();
  const kernels::StepState verdict = optimizer_.core().latest->get();
  if (verdict.unexplained == 0 || !mend_together(optimizer_.core().world(), mender, work)) {
    mender.note_loss(verdict.loss);
    if (result.applied()) mender.good_scale = verdict.scale;
    return result;
  }
  const RngGuard guard;
  set_rng_state(work.start);
  issue(work);
  const optim::StepResult second = ask_for_verdict();
  mender.note_loss(second.loss());
  // If the steps before this one brought the scale down in vain, it would take thousands of steps to grow back.
  Scaler& scaler = optimizer_.core().scaler.impl();
  const double good_scale = mender.good_scale.value_or(scaler.options().init_scale);
  if (verdict.scale <= 1 && good_scale > verdict.scale) scaler.set_scale(good_scale);
  return second;
}

}  // namespace detail

optim::StepResult optim::Optimizer::step(const amp::MixedPrecision& amp, const std::function<Tensor()>& loss_of) {
  return step(amp, {1}, [&](std::size_t /*only*/) { return loss_of(); });
}

optim::StepResult optim::Optimizer::step(const amp::MixedPrecision& amp, const std::vector<double>& weights,
                                         const std::function<Tensor(std::size_t)>& loss_of) {
  require(!weights.empty() || core_->averager, "step: needs the weight of at least one micro-batch");
  const detail::StepWork work{rng_state(), weights, loss_of};
  detail::Stepper stepper(*this, amp);
  stepper.issue(work);
  return stepper.settle(stepper.ask_for_verdict(), work);
}

}  // namespace halfstep
