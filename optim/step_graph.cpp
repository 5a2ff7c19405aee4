#include "halfstep/optim/step_graph.h"

#include <map>

#include "halfstep/amp/module_tree.h"
#include "halfstep/core/capture.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/landing.h"
#include "halfstep/optim/outside_inputs.h"
#include "halfstep/optim/stepper.h"

namespace halfstep::optim {
namespace {

using namespace detail;

constexpr std::size_t most_graphs = 64;
/// One of so many steps of a shape is eager, to see that the loss still reads what its graph does.
constexpr std::int64_t check_every = 256;

}  // namespace

class StepGraph::Impl {
 public:
  Impl(Optimizer& optimizer, const amp::MixedPrecision& amp, LossOf loss_of, StepGraphOptions options)
      : optimizer_(optimizer),
        amp_(amp),
        stepper_(optimizer, amp),
        loss_of_(std::move(loss_of)),
        options_(std::move(options)) {}

  std::optional<StepResult> step(const std::vector<Tensor>& given) {
    const std::vector<Tensor> batch = landing_.bring(given, device());
    const std::optional<StepResult> previous = finish();
    const StepWork work = work_on(batch);
    Captured* captured = graph_for(batch);
    if (captured != nullptr && captured->uses++ % check_every != 0) {
      replay(*captured, batch);
    } else {
      stepper_.issue(captured != nullptr ? watched_work_on(batch, *captured) : work);
    }
    known_ = circumstances();
    pending_ = {stepper_.ask_for_verdict(), work};
    return previous;
  }

  std::optional<StepResult> finish() {
    const auto pending = std::exchange(pending_, std::nullopt);
    return pending ? std::optional(stepper_.settle(pending->first, pending->second)) : std::nullopt;
  }

  std::int64_t replays() const { return replays_; }

 private:
  using Numbers = std::vector<std::uint64_t>;

  /// A step for one shape of batch.
  struct Captured {
    std::vector<Tensor> inputs = {};
    kernels::Graph launch = {};
    std::int64_t uses = 0;
    std::optional<OutsideInputs> outside = {};
    // As they were when it was captured.
    RngState start = {};
    std::int64_t steps = 0;
    /// Philox blocks that it uses.
    std::uint64_t draws = 0;
  };

  OptimizerCore& core() const { return optimizer_.core(); }
  Device device() const { return core().slots[0].parameter.device(); }

  StepWork work_on(const std::vector<Tensor>& batch) const {
    return {rng_state(), {1}, [this, batch](std::size_t /*only*/) { return loss_of_(batch); }};
  }

  /// The same, but it throws unless the loss reads what it did in that shape's earlier steps.
  StepWork watched_work_on(const std::vector<Tensor>& batch, Captured& captured) const {
    const auto loss_of = [this, batch, &captured](std::size_t /*only*/) {
      const OutsideWatch watch(batch);
      Tensor loss = loss_of_(batch);
      const bool repeats = !captured.outside || watch.seen().repeat(*captured.outside);
      require(repeats || captured.launch, "it uses a number or a tensor from outside its batch that changes");
      require(repeats,
              "StepGraph: the loss uses a number or a tensor from outside its batch that has changed, and up to {} "
              "steps have replayed the old one. Put it in the batch: graph.step({{x, y, hs::full({{}}, number)}}).",
              check_every - 1);
      captured.outside = watch.seen();
      return loss;
    };
    return {rng_state(), {1}, loss_of};
  }

  /// What every graph relies on. If other hands change any of it, they are all captured again.
  Numbers circumstances() const {
    Numbers all = {rng_state().seed, static_cast<std::uint64_t>(core().generation), amp_.promotions().size(),
                   modes_digest};
    for (const Slot& slot : core().slots) {
      const Storage& storage = *slot.parameter.impl().storage;
      all.insert(all.end(), {storage.serial(), storage.version(), slot.parameter.requires_grad() ? 1U : 0U,
                             slot.parameter.grad().defined() ? 1U : 0U});
    }
    return all;
  }

  Numbers key_of(const std::vector<Tensor>& batch) const {
    Numbers key = {core().curvature && core().curvature->is_due(optimizer_.steps()) ? 1U : 0U};
    for (const Tensor& tensor : batch) {
      key.insert(key.end(), {static_cast<std::uint64_t>(tensor.dtype()), tensor.shape().size()});
      for (const Shape& numbers : {tensor.shape(), tensor.strides()}) {
        key.insert(key.end(), numbers.begin(), numbers.end());
      }
    }
    return key;
  }

  // A shape's first step is eager. It makes the optimizer's state and the libraries' plans, which a graph cannot.
  Captured* graph_for(const std::vector<Tensor>& batch) {
    if (device().is_cpu() || !options_.capture) return nullptr;
    if (core().averager) {
      tell("the ranks agree on the host in each step");
      return nullptr;
    }
    if (known_ != circumstances()) drop_graphs();
    const Numbers key = key_of(batch);
    if (!graphs_.contains(key) && graphs_.size() == most_graphs) {
      tell(fmt::format("batches come in more than {} shapes", most_graphs));
      return nullptr;
    }
    Captured& captured = graphs_[key];
    try {
      if (!captured.outside) captured.uses = 0;  // Its first step has yet to come, or threw.
      if (captured.outside && !captured.launch) capture(captured, batch);
      return &captured;
    } catch (const Error& error) {
      tell(error.what());
      options_.capture = false;
      drop_graphs();
      return nullptr;
    }
  }

  void capture(Captured& captured, const std::vector<Tensor>& batch) {
    if (!pool_) pool_.emplace(device());
    if (!late_.defined() || late_.device() != device()) late_ = empty({sizeof(LateValues)}, uint8, device());
    for (const Tensor& tensor : batch) {
      captured.inputs.push_back(empty(tensor.shape(), tensor.dtype(), device(), tensor.strides()));
    }
    captured.start = rng_state();
    captured.steps = optimizer_.steps();

    const RngGuard nothing_is_drawn_yet;
    kernels::Backend& backend = kernels::backend(device());
    std::exception_ptr failure;
    backend.begin_capture();
    pool_->open();
    late_values() = data_of<LateValues>(late_);
    try {
      stepper_.issue(watched_work_on(captured.inputs, captured));
    } catch (...) {
      failure = std::current_exception();
    }
    late_values() = nullptr;
    const bool is_fit = pool_->close();
    captured.launch = backend.end_capture();
    if (failure) std::rethrow_exception(failure);
    require(is_fit, "{}", pool_->why_unfit());
    captured.draws = rng_state().offset - captured.start.offset;
  }

  void replay(const Captured& captured, const std::vector<Tensor>& batch) {
    kernels::Backend& backend = kernels::backend(device());
    const RngState now = rng_state();
    const std::uint64_t probes =
        core().curvature ? (optimizer_.steps() - captured.steps) * core().curvature->probes() : 0;
    const LateValues values{{.offset = now.offset - captured.start.offset}, {.stream = probes}, optimizer_.lr()};
    backend.copy_from_host(late_.data(), &values, sizeof values);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].numel() > 0) backend.copy_within(captured.inputs[i].data(), batch[i].data(), bytes_of(batch[i]));
    }
    captured.launch();
    set_rng_state({now.seed, now.offset + captured.draws});
    for (const Slot& slot : core().slots) {
      if (slot.parameter.requires_grad()) OptimizerCore::note_written(slot);
    }
    ++replays_;
  }

  void drop_graphs() {
    graphs_.clear();
    pool_.reset();
  }

  void tell(const std::string& reason) {
    if (const auto listener = std::exchange(options_.on_eager, nullptr)) listener(reason);
  }

  Optimizer& optimizer_;
  amp::MixedPrecision amp_;
  Stepper stepper_;
  LossOf loss_of_;
  StepGraphOptions options_;
  Landing landing_;
  std::optional<std::pair<StepResult, StepWork>> pending_;

  std::optional<GraphPool> pool_;
  Tensor late_;
  std::map<Numbers, Captured> graphs_;
  Numbers known_;
  std::int64_t replays_ = 0;
};

StepGraph::StepGraph(Optimizer& optimizer, const amp::MixedPrecision& amp, LossOf loss_of,
                     const StepGraphOptions& options)
    : impl_(std::make_unique<Impl>(optimizer, amp, std::move(loss_of), options)) {}

StepGraph::~StepGraph() = default;

std::optional<StepResult> StepGraph::step(const std::vector<Tensor>& batch) { return impl_->step(batch); }
std::optional<StepResult> StepGraph::finish() { return impl_->finish(); }
std::int64_t StepGraph::replays() const { return impl_->replays(); }

}  // namespace halfstep::optim
