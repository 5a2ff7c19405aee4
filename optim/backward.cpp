// The backward pass of one optimizer or of several.
#include <unordered_map>

#include "halfstep/amp/dispatch_table.h"
#include "halfstep/amp/table_hook.h"
#include "halfstep/autograd/context.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::optim {
namespace {

using namespace detail;

/// The trainable parameters of all the optimizers, each once.
class Targets {
 public:
  void add(const OptimizerCore& core) {
    for (const Slot& slot : core.slots) {
      const Tensor& p = slot.parameter;
      if (p.requires_grad() && index_.emplace(&p.impl(), list_.size()).second) list_.push_back(p);
    }
  }

  const std::vector<Tensor>& list() const { return list_; }

  /// Of `gradients`, which has one for each target, those of each of an optimizer's slots.
  std::vector<Tensor> share_of(const OptimizerCore& core, const std::vector<Tensor>& gradients) const {
    std::vector<Tensor> share;
    for (const Slot& slot : core.slots) {
      const auto found = index_.find(&slot.parameter.impl());
      share.push_back(found != index_.end() ? gradients[found->second] : Tensor());
    }
    return share;
  }

 private:
  std::vector<Tensor> list_;
  std::unordered_map<const TensorImpl*, std::size_t> index_;
};

/// Apex patches PyTorch's ops in `initialize`, so a ported program may lack the guard and quietly train in FP32.
void require_autocast(const Pass& pass, const std::string& optimizer) {
  require(pass.runs_any(&Node::is_from_autocast) || !pass.runs_any([](const Node& node) {
    return rule_of(node.op) == Rule::low && node.outputs[0].dtype == float32;
  }),
          "{}: amp::initialize set it up for 16 bits, but this loss was computed with no autocast, and so in FP32. "
          "Before the forward pass, write: const auto autocast = amp.autocast();",
          optimizer);
}

}  // namespace

void backward(const Tensor& loss, const std::vector<std::reference_wrapper<Optimizer>>& optimizers,
              const BackwardOptions& options) {
  require(!optimizers.empty(), "backward: needs at least one optimizer");
  const OptimizerCore& first = optimizers[0].get().core();
  require_one_element("backward", loss);
  require(std::isfinite(options.weight), "backward: .weight must be finite, got {}", options.weight);
  require(
      loss.requires_grad(),
      "{}: none of its {} parameters can get a gradient from this loss. Did the forward pass run under NoGrad, or are "
      "they all frozen?",
      first.options.name, first.slots.size());
  if (const TableHook* hook = TableHook::from(context().cast_hook.get())) hook->require_followed(/*all_ran=*/true);
  const ContextGuard plain({.recording = false});

  Targets targets;
  std::vector<Optimizer*> probing;
  Tensor lowest_probe;
  bool needs_tiny_values = false;
  for (Optimizer& optimizer : optimizers) {
    const OptimizerCore& core = optimizer.core();
    targets.add(core);
    if (!core.curvature || !core.curvature->is_due(optimizer.steps())) continue;
    probing.push_back(&optimizer);
    needs_tiny_values = needs_tiny_values || core.curvature->needs_tiny_values();
    const Tensor probe = core.curvature->scaler().impl().state_tensor(loss.device());
    lowest_probe = lowest_probe.defined() ? minimum(lowest_probe, probe) : probe;
  }

  Pass pass("backward", {loss}, targets.list());
  if (first.expects_autocast) require_autocast(pass, first.options.name);
  Scaler& scaler = first.scaler.impl();
  const bool scaled = scaler.enabled() && (first.always_scales || pass.holds_fp16());
  // AdaHessian's two passes need no scale for each op while they have a loss scale, as curvature.h explains.
  const bool scales_each_op = pass.needs_op_scales(/*create_graph=*/needs_tiny_values || (!probing.empty() && !scaled));
  ScaledRun run{.weight = options.weight,
                .scaled = scaled,
                .create_graph = !probing.empty(),
                .retain_graph = options.retain_graph || !probing.empty(),
                .scales_each_op = scales_each_op,
                .probe = lowest_probe};
  // Only one optimizer's gradients leave while the pass runs, so that all ranks send theirs in the same order.
  if (first.averager && options.last) {
    first.averager->begin();
    run.on_complete = std::bind_front(&Averager::offer, first.averager.get());
  }
  auto [gradients, lift] = scaler.run(pass, std::move(run));

  std::unordered_map<const Optimizer*, std::vector<Tensor>> estimates;
  for (const Optimizer* optimizer : probing) {
    const OptimizerCore& core = optimizer->core();
    estimates[optimizer] =
        core.curvature->estimate(core.slots, targets.share_of(core, gradients), optimizer->steps(),
                                 {.scaled = scaled,
                                  .retain_graph = options.retain_graph || optimizer != probing.back(),
                                  .scales_each_op = scales_each_op,
                                  .lift = lift});
  }
  if (!options.retain_graph) pass.free_graph();

  // Only now does anything change, so an error above leaves no gradient without its curvature.
  const std::vector<Tensor> complete = with_zeros_where_reached(pass, std::move(gradients));
  for (Optimizer& optimizer : optimizers) {
    OptimizerCore& core = optimizer.core();
    core.pass_scaler = first.scaler;
    if (core.curvature) Curvature::accumulate(core.slots, targets.share_of(core, complete), estimates[&optimizer]);
  }
  deliver(pass, complete);
  for (const Optimizer& optimizer : optimizers) {
    if (optimizer.core().averager && options.last) optimizer.core().averager->average(&optimizer.core() == &first);
  }
}

}  // namespace halfstep::optim
