// A training step, in the order that it happens:
//
//   1. autocast and the forward pass, for each micro-batch
//   2. its backward pass, under the loss scale, and perhaps a curvature
//   3. the mean over the ranks
//   4. the check, the clipping and the update, or the skip
//   5. the status
//   6. recovery from an overflow that no scale can cure, and from running out of memory
//
// The host waits for nothing before 6, so a GPU can record 1 to 4 as a graph. A bad step is skipped whole, so recovery
// has nothing to undo.
#include "halfstep/optim/step/step.h"

#include "halfstep/amp/autocast/dispatch_table.h"
#include "halfstep/amp/autocast/table_hook.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/capture.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/distributed/process_group.h"
#include "halfstep/optim/step/saved_gradients.h"
#include "halfstep/optim/step/targets.h"

namespace halfstep {

using detail::Step;
using optim::Optimizer;
using optim::StepResult;

StepResult Optimizer::step(const amp::MixedPrecision& amp, const std::vector<double>& weights,
                           const std::function<Tensor(std::size_t)>& loss_of) {
  const detail::StepWork work{detail::Snapshot(), weights, loss_of};
  Step step(*this, amp);
  step.within_memory([&] { step.launch(work); });
  const StepResult first = Step::status(*core_);
  return step.within_memory([&] { return step.finish(first, work); });
}

StepResult Optimizer::step(const amp::MixedPrecision& amp, const std::function<Tensor()>& loss_of) {
  return step(amp, {1}, [&](std::size_t /*only*/) { return loss_of(); });
}

void Optimizer::backward(const Tensor& loss, const optim::BackwardOptions& options) {
  Step::backward(loss, {*this}, options);
}

void optim::backward(const Tensor& loss, const Step::Optimizers& optimizers, const optim::BackwardOptions& options) {
  Step::backward(loss, optimizers, options);
}

StepResult Optimizer::step() {
  Step::update(*this, {});
  return Step::status(*core_);
}

namespace detail {

// 1. Autocast and micro-batches.

void Step::launch(const StepWork& work) {
  OptimizerCore& core = optimizer_.core();
  require(!work.weights.empty() || core.reducer, "step: needs the weight of at least one micro-batch");
  const SavedGradients before(core);
  amp_.impl().note_weights();
  try {
    DeferredEffects running_statistics;
    Tensor total = work.weights.empty() ? tensor({0}, {}) : Tensor();
    for (std::size_t i = 0; i < work.weights.size(); ++i) {
      const amp::Autocast autocast = amp_.autocast();
      const Tensor loss = work.result_of(i);
      backward(loss, {optimizer_}, {.weight = work.weights[i], .last = i + 1 == work.weights.size()},
               /*can_undo=*/true);
      const ContextGuard plain({.recording = false});
      const Tensor share = work.weights[i] == 1 ? detach(loss) : work.weights[i] * cast(loss, widened(loss.dtype()));
      total = total.defined() ? total + share : share;
    }
    update(optimizer_, total);
    running_statistics.run(/*veto=*/core.step.field(offsetof(kernels::StepState, unexplained)));
  } catch (...) {
    before.restore();
    set_rng_state(work.start.rng);
    throw;
  }
}

// 2. The backward pass.

namespace {

void check_loss(const Tensor& loss, const OptimizerCore& core, const optim::BackwardOptions& options) {
  require_one_element("backward", loss);
  require(std::isfinite(options.weight), "backward: .weight must be finite, got {}", options.weight);
  require(
      loss.requires_grad(),
      "{}: none of its {} parameters can get a gradient from this loss. Did the forward pass run under NoGrad, or are "
      "they all frozen?",
      core.options.name, core.slots.size());
  if (const TableHook* hook = TableHook::from(context().cast_hook.get())) hook->require_followed(/*all_ran=*/true);
}

/// Apex patches PyTorch's ops in `initialize`, so a ported program may lack the guard and quietly train in FP32.
void require_autocast(const Pass& pass, const std::string& optimizer) {
  require(pass.runs_any(&Node::is_from_autocast) || !pass.runs_any([](const Node& node) {
    return rule_of(node.op) == Rule::low && node.outputs[0].dtype == float32;
  }),
          "{}: amp::initialize set it up for 16 bits, but this loss was computed with no autocast, and so in FP32. "
          "Before the forward pass, write: const auto autocast = amp.autocast();",
          optimizer);
}

/// 16-bit copies of the weights cost half of what the weights do. With activations of 1.5 times that in 16 bits, which
/// FP32 would double, the step is still no larger than in FP32, at its start or when all the gradients are there.
void decide_on_copies(OptimizerCore& core, const Pass& pass) {
  if (core.keeps_copies) return;
  std::unordered_set<const Storage*> seen;
  std::int64_t activations = 0;
  pass.runs_any([&](const Node& node) {
    for (const Saved& saved : node.saved) {
      if (!saved.data.defined() || !is_16_bit(saved.data.dtype())) continue;
      const Storage* storage = saved.data.impl().storage.get();
      if (storage->use() == &MemoryUse::activations && seen.insert(storage).second) activations += saved.data.numel();
    }
    return false;
  });
  std::int64_t weights = 0;
  for (const Slot& slot : core.slots) weights += slot.parameter.numel();
  if (activations > 0) core.keeps_copies = !core.is_lean && 2 * activations >= 3 * weights;
}

/// How the pass is scaled, given the optimizers that will differentiate it.
ScaledRun plan_scaling(const Pass& pass, const OptimizerCore& first, const std::vector<Optimizer*>& second_order,
                       const optim::BackwardOptions& options) {
  ScaledRun run{.weight = options.weight,
                .scaled = first.scaler.impl().enabled() && (first.always_scales || pass.holds_fp16()),
                .create_graph = !second_order.empty(),
                .retain_graph = options.retain_graph || !second_order.empty()};
  bool one_scale_serves = true;
  for (const Optimizer* optimizer : second_order) {
    const Curvature& curvature = *optimizer->core().curvature;
    const Tensor probe = curvature.scaler.impl().state_tensor(pass.outputs()[0].device());
    run.probe = run.probe.defined() ? minimum(run.probe, probe) : probe;
    one_scale_serves = one_scale_serves && run.scaled && curvature.options.is_coarse;
  }
  run.scales_each_op = pass.needs_op_scales(/*create_graph=*/!one_scale_serves);
  return run;
}

}  // namespace

void Step::backward(const Tensor& loss, const Optimizers& optimizers, const optim::BackwardOptions& options,
                    bool can_undo) {
  require(!optimizers.empty(), "backward: needs at least one optimizer");
  const OptimizerCore& first = optimizers[0].get().core();
  check_loss(loss, first, options);
  const ContextGuard plain({.recording = false});

  Targets targets;
  std::vector<Optimizer*> second_order;
  for (Optimizer& optimizer : optimizers) {
    const OptimizerCore& core = optimizer.core();
    targets.add(core);
    if (core.curvature && core.curvature->is_due(optimizer.steps())) second_order.push_back(&optimizer);
  }
  Pass pass("backward", {loss}, targets.list());
  if (first.expects_autocast) require_autocast(pass, first.options.name);

  for (const Optimizer& optimizer : optimizers) decide_on_copies(optimizer.core(), pass);
  ScaledRun run = plan_scaling(pass, first, second_order, options);
  run.lean = std::ranges::all_of(optimizers, [](const Optimizer& optimizer) { return optimizer.core().is_lean; });
  if (can_undo) {
    run.on_unscaled = [&](std::size_t target, Tensor& gradient) {
      Tensor& total = pass.targets()[target].node->grad;
      if (!total.defined()) return;
      add_to_total(total, gradient);
      gradient = total;
    };
  }
  // Only one optimizer's gradients leave while the pass runs, so that all ranks send theirs in the same order.
  if (first.reducer && options.last) {
    first.reducer->begin();
    run.on_complete = std::bind_front(&GradientReducer::offer, first.reducer.get());
  }
  auto [gradients, lift] = first.scaler.impl().run(pass, run);

  std::unordered_map<const Optimizer*, std::vector<Tensor>> curvatures;
  for (Optimizer* optimizer : second_order) {
    const OptimizerCore& core = optimizer->core();
    const ScaledRun again{.scaled = run.scaled,
                          .retain_graph = options.retain_graph || optimizer != second_order.back(),
                          .scales_each_op = run.scales_each_op,
                          .lift = lift,
                          .lean = run.lean};
    curvatures[optimizer] = core.curvature->estimate(core.slots, targets.share_of(core, gradients), optimizer->steps(),
                                                     again, std::bind_front(&Optimizer::estimate_curvature, optimizer));
  }
  if (!options.retain_graph) pass.free_graph();

  // Only now does anything change, so an error above leaves no gradient without its curvature.
  const std::vector<Tensor> complete = with_zeros_where_reached(pass, std::move(gradients));
  for (Optimizer& optimizer : optimizers) {
    OptimizerCore& core = optimizer.core();
    core.pass_scaler = first.scaler;
    if (core.curvature) Curvature::accumulate(core.slots, targets.share_of(core, complete), curvatures[&optimizer]);
  }
  deliver(pass, complete);

  // 3. The mean over the ranks, most of which has travelled by now.
  for (const Optimizer& optimizer : optimizers) {
    if (optimizer.core().reducer && options.last) optimizer.core().reducer->average(&optimizer.core() == &first);
  }
}

// 4. The update.

namespace {

std::vector<optim::Update> collect_updates(OptimizerCore& core, double lr) {
  std::vector<optim::Update> updates;
  for (Slot& slot : core.slots) {
    Tensor gradient = slot.parameter.grad();
    if (!gradient.defined()) continue;
    if (!core.is_lean) gradient = cast(gradient, widened(gradient.dtype()));  // A lean one may share the parameter.
    updates.push_back(
        {slot.parameter, alias(gradient), lr * slot.lr_factor, slot.weight_decay, slot.curvature, &slot, &core});
    require(gradient.device() == updates[0].gradient.device(),
            "{}: its parameters must be on one device, got {} and {}. Move the model with to().", core.options.name,
            updates[0].gradient.device(), gradient.device());
  }
  const auto is_trained = [](const Slot& slot) { return slot.parameter.requires_grad(); };
  require(
      std::ranges::any_of(core.slots, is_trained) || !updates.empty(),
      "{}: none of its {} parameters has a gradient, since all are frozen. After add_lora, make the optimizer anew.",
      core.options.name, core.slots.size());
  require(
      !updates.empty(),
      "{}: none of its {} parameters has a gradient. Did the forward pass run under NoGrad, is the loss from another "
      "model, or was backward not called since the last step?",
      core.options.name, core.slots.size());
  return updates;
}

/// Has the device decide whether the step is applied, and by how much it is clipped.
void judge(OptimizerCore& core, const std::vector<Tensor>& gradients, double lr) {
  const Device device = gradients[0].device();
  const Tensor squared_norm = sum_of_squares(gradients, device);
  const Tensor curvature_squares = core.curvature ? core.curvature->check(core.slots, device) : Tensor();
  const bool is_double = std::ranges::count(gradients, float64, &Tensor::dtype) == std::ssize(gradients);
  Scaler& scaler = core.pass_scaler.impl();
  kernels::backend(device).decide(
      kernels::JudgeStep{core.step.on(device), scaler.state_on(device), data_of<double>(squared_norm),
                         data_of<double>(curvature_squares), is_double ? 0x1p1020 : 0x1p124, core.options.max_grad_norm,
                         lr, graph_inputs() != nullptr ? &graph_inputs()->lr : nullptr, scaler.options().min_scale});
}

/// Counts the step, and gathers what the host will want to know into one record.
void count_step(OptimizerCore& core, Tensor loss) {
  const Device device = core.step.device();
  const optim::World world = core.world();
  if (loss.defined() && world.size() > 1) loss = tensor({world.sum(loss.item()) / world.size()}, {}, {float64});
  if (loss.defined()) loss = to(loss, device);
  Scaler& scaler = core.pass_scaler.impl();
  kernels::backend(device).decide(
      kernels::CountStep{core.step.on(device), loss.defined() ? rows_of(loss) : kernels::Rows(),
                         scaler.enabled() ? scaler.state_on(device) : nullptr,
                         core.curvature ? core.curvature->scaler.impl().state_on(device) : nullptr});
}

}  // namespace

void Step::update(Optimizer& optimizer, const Tensor& loss) {
  const ContextGuard plain({.recording = false});
  OptimizerCore& core = optimizer.core();
  core.require_saved_order(core.saved_norms);
  core.saved_norms.clear();
  if (core.reducer && !core.reducer->is_averaged()) core.reducer->average(/*were_offered=*/false);

  const double lr = optimizer.lr();
  const std::vector<optim::Update> updates = collect_updates(core, lr);
  std::vector<Tensor> gradients(updates.size());
  std::ranges::transform(updates, gradients.begin(), &optim::Update::gradient);
  judge(core, gradients, lr);

  // A fused kernel clips and skips for itself. A capturable update has `assign` skip. For any other, the host waits.
  if (core.is_fused || core.options.capturable || core.step.read().applied != 0) {
    if (!core.is_fused) scale_all(gradients, core.step.field(offsetof(kernels::StepState, clip_factor)));
    const Tensor applied =
        core.options.capturable ? core.step.field(offsetof(kernels::StepState, applied)) != 0 : Tensor();
    const ContextGuard gated({.recording = false, .write_if = applied.defined() ? &applied : nullptr});
    try {
      OptimizerCore::on_master_weights(updates, [&] { optimizer.update(updates); });
    } catch (const OutOfMemory& error) {
      if (core.is_fused) throw;  // It allocates before it writes, so the step can be taken again.
      fail("{}: its update was cut short, and some weights may have moved: {}", core.options.name, error.what());
    }
    core.require_state_written();
  }
  optimizer.zero_grad();
  count_step(core, loss);
}

// 5. The status.

namespace {

constexpr double most_skips_in_a_row = 50;

std::string likely_cause(const kernels::StepState& step) {
  if (step.failure == kernels::failure::forward) {
    return "The loss is not finite, which no loss scale can cure. Look for NaN in the data, or lower the learning "
           "rate. step(amp, loss_of) names the cause, and recovers if activations outgrow FP16.";
  }
  if (std::isfinite(step.grad_norm) && step.grad_norm * step.clip_factor > 1e18) {
    return fmt::format(
        "The gradients' norm is {:.3g}, whose square the optimizer's state cannot hold. Set .max_grad_norm, or make "
        "the loss smaller.",
        step.grad_norm);
  }
  if (std::isfinite(step.grad_norm)) {
    return "The gradients are finite, but the Hessian-vector product is not. Look for an op with no finite second "
           "derivative there, such as sqrt or pow near 0, or use BF16.";
  }
  if (step.scale > 1) {
    return fmt::format("The gradients overflow at loss scale {}. Use a lower or a dynamic scale.", step.scale);
  }
  return fmt::format(
      "The loss is finite, but the gradients are not even at loss scale {}. That points to an overflow hidden in the "
      "forward pass, or to a derivative such as that of sqrt or log at 0.",
      step.scale);
}

}  // namespace

// A GPU is asked about the step before this one, so that the host does not wait.
StepResult Step::status(OptimizerCore& core) {
  const auto previous = std::exchange(core.latest, std::make_shared<StepStatus>(core.step.read_later()));
  const kernels::StepState& known = (core.step.device().is_cpu() ? core.latest : previous)->get();
  if (known.skips_in_a_row >= most_skips_in_a_row) {
    fail("{}: {} steps in a row were skipped, and the weights are as they were before them. {}", core.options.name,
         known.skips_in_a_row, likely_cause(known));
  }
  return StepResult(core.latest);
}

// 6. Recovery.

// Neither measure changes a bit of the result. Ranks cannot take a step again, since the others are waiting within it.
bool Step::make_room() {
  if (optimizer_.core().reducer) return false;
  const bool had_copies = optimizer_.core().drop_copies();
  return amp_.impl().start_recomputing() || had_copies;
}

StepResult Step::finish(const StepResult& result, const StepWork& work) {
  OptimizerCore& core = optimizer_.core();
  OverflowRecovery& recovery = amp_.impl();
  const kernels::StepState first = core.latest->get();
  if (first.unexplained == 0 || !recover_together(core.world(), recovery, work)) {
    recovery.note_loss(first.loss);
    if (result.applied()) recovery.good_scale = first.scale;
    return result;
  }
  const RngGuard guard;
  set_rng_state(work.start.rng);
  launch(work);
  const StepResult second = status(core);
  recovery.note_loss(second.loss());
  // If the steps before this one brought the scale down in vain, it would take thousands of steps to grow back.
  Scaler& scaler = core.scaler.impl();
  const double good_scale = recovery.good_scale.value_or(scaler.options().init_scale);
  if (first.scale <= 1 && good_scale > first.scale) scaler.set_scale(good_scale);
  return second;
}

}  // namespace detail
}  // namespace halfstep
