#include "halfstep/optim/step/step_graph.h"

#include <bit>
#include <map>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/capture.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/step/batch_prefetcher.h"
#include "halfstep/optim/step/outside_inputs.h"
#include "halfstep/optim/step/step.h"

namespace halfstep::optim {
namespace {

using namespace detail;

constexpr std::size_t most_graphs = 64;
/// Micro-batches are used to save memory, and a graph holds three copies of them all.
constexpr std::size_t most_micro_batch_bytes = 64 << 20;
/// One of so many steps of a shape is eager, to see that the loss still reads what its graph does.
constexpr std::int64_t check_every = 256;

}  // namespace

class StepGraph::Impl {
 public:
  Impl(Optimizer& optimizer, const amp::MixedPrecision& amp, LossOf loss_of, StepGraphOptions options)
      : optimizer_(optimizer),
        amp_(amp),
        step_(optimizer, amp),
        loss_of_(std::move(loss_of)),
        options_(std::move(options)) {}

  std::optional<StepResult> step(const std::vector<double>& weights, const BatchOf& batch_of) {
    const std::optional<Inputs> whole = gather(weights, batch_of);
    unreported_ = finish();
    const StepWork work = whole ? work_on(*whole) : work_as_needed(weights, batch_of);
    const std::int64_t generation = core().generation;
    step_.within_memory([&] { launch(whole, work); });
    if (generation != core().generation) drop_graphs();
    known_ = circumstances();
    pending_ = {Step::status(core()), work};
    return std::exchange(unreported_, std::nullopt);
  }

  std::optional<StepResult> finish() {
    const auto pending = std::exchange(pending_, std::nullopt);
    if (!pending) return std::exchange(unreported_, std::nullopt);
    return step_.within_memory([&] { return step_.finish(pending->first, pending->second); });
  }

  std::int64_t replays() const { return replays_; }

 private:
  using Numbers = std::vector<std::uint64_t>;

  /// All of a step's tensors, on the device. A graph must read weights that change from there too, so they come last.
  struct Inputs {
    std::vector<Tensor> tensors = {};
    /// Where each micro-batch starts, and where the last one ends.
    std::vector<std::ptrdiff_t> borders = {0};
  };

  /// A step for one shape of batch.
  struct Captured {
    Inputs inputs = {};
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

  bool may_capture() {
    if (device().is_cpu() || !options_.capture) return false;
    if (core().reducer) return tell("the ranks agree on the host in each step");
    return core().is_fused || core().options.capturable || tell("the optimizer's options do not say .capturable");
  }

  void launch(const std::optional<Inputs>& whole, const StepWork& work) {
    Captured* captured = whole ? graph_for(*whole) : nullptr;
    if (captured != nullptr && captured->uses++ % check_every != 0) return replay(*captured, whole->tensors);
    try {
      return step_.launch(captured != nullptr ? watched_work_on(*whole, *captured) : work);
    } catch (const OutOfMemory&) {
      const bool had_pool = pool_.has_value();
      drop_graphs();
      if (!had_pool) throw;
    }
    options_.capture = tell("the graphs held memory that a step needed");
    step_.launch(work);
  }

  /// Nothing, if the micro-batches are better fetched one at a time.
  std::optional<Inputs> gather(const std::vector<double>& weights, const BatchOf& batch_of) {
    if (weights.size() != 1 && (weights.empty() || !gathers_micro_batches_ || !may_capture())) return std::nullopt;
    Inputs all;
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      for (const Tensor& tensor : batch_of(i)) bytes += bytes_of(all.tensors.emplace_back(tensor));
      all.borders.push_back(std::ssize(all.tensors));
      if (weights.size() == 1 || bytes <= most_micro_batch_bytes) continue;
      gathers_micro_batches_ = tell("its micro-batches take more than 64 MiB");
      return std::nullopt;
    }
    if (weights != std::vector<double>{1}) all.tensors.push_back(tensor(weights, {std::ssize(weights)}, {float64}));
    all.tensors = prefetcher_.bring(all.tensors, device());
    return all;
  }

  StepWork work_as_needed(const std::vector<double>& weights, const BatchOf& batch_of) const {
    const auto loss_of = [this, batch_of](std::size_t i) {
      std::vector<Tensor> batch = batch_of(i);
      for (Tensor& tensor : batch) tensor = to(tensor, device());
      return loss_of_(batch);
    };
    return {Snapshot(), weights, loss_of};
  }

  StepWork work_on(const Inputs& inputs) const {
    const auto loss_of = [this, inputs](std::size_t i) {
      const auto first = inputs.tensors.begin();
      Tensor loss = loss_of_({first + inputs.borders[i], first + inputs.borders[i + 1]});
      if (inputs.borders.back() == std::ssize(inputs.tensors)) return loss;
      const DType wide = widened(loss.dtype());
      return cast(loss, wide) * cast(select(inputs.tensors.back(), 0, static_cast<std::int64_t>(i)), wide);
    };
    return {Snapshot(), std::vector<double>(inputs.borders.size() - 1, 1), loss_of};
  }

  /// The same, but it throws unless the loss reads what it did in that shape's earlier steps.
  StepWork watched_work_on(const Inputs& inputs, Captured& captured) const {
    StepWork work = work_on(inputs);
    work.result_of = [plain = work.result_of, batch = inputs.tensors, &captured](std::size_t i) {
      if (i > 0) return plain(i);
      const OutsideWatch watch(batch);
      Tensor loss = plain(i);
      const bool repeats = !captured.outside || watch.seen().repeat(*captured.outside);
      require(repeats || captured.launch, "it uses a number or a tensor from outside its batch that changes");
      require(repeats,
              "StepGraph: the loss uses a number or a tensor from outside its batch that has changed, and up to {} "
              "steps have replayed the old one. Put it in the batch: graph.step({{x, y, hs::full({{}}, number)}}).",
              check_every - 1);
      captured.outside = watch.seen();
      return loss;
    };
    return work;
  }

  /// What every graph relies on. If other hands change any of it, they are all captured again.
  Numbers circumstances() const {
    Numbers all = {rng_state().seed, static_cast<std::uint64_t>(core().generation), amp_.promotions().size(),
                   thread_state().modes_digest};
    if (core().options.capturable && !core().reads_lr_on_device) {
      all.push_back(std::bit_cast<std::uint64_t>(optimizer_.lr()));
    }
    for (const Slot& slot : core().slots) {
      const Storage& storage = *slot.parameter.impl().storage;
      all.insert(all.end(), {storage.serial(), storage.version(), slot.parameter.requires_grad() ? 1U : 0U,
                             slot.parameter.grad().defined() ? 1U : 0U});
    }
    return all;
  }

  Numbers key_of(const Inputs& inputs) const {
    Numbers key = {core().curvature && core().curvature->is_due(optimizer_.steps()) ? 1U : 0U};
    key.insert(key.end(), inputs.borders.begin(), inputs.borders.end());
    for (const Tensor& tensor : inputs.tensors) {
      key.insert(key.end(), {static_cast<std::uint64_t>(tensor.dtype()), tensor.shape().size()});
      for (const Shape& numbers : {tensor.shape(), tensor.strides()}) {
        key.insert(key.end(), numbers.begin(), numbers.end());
      }
    }
    return key;
  }

  // A shape's first step is eager. It makes the optimizer's state and the libraries' plans, which a graph cannot.
  Captured* graph_for(const Inputs& inputs) {
    if (!may_capture()) return nullptr;
    if (known_ != circumstances()) drop_graphs();
    const Numbers key = key_of(inputs);
    if (!graphs_.contains(key) && graphs_.size() == most_graphs) {
      tell(fmt::format("batches come in more than {} shapes", most_graphs));
      return nullptr;
    }
    Captured& captured = graphs_[key];
    try {
      if (!captured.outside) captured.uses = 0;  // Its first step has yet to come, or threw.
      if (captured.outside && !captured.launch) capture(captured, inputs);
      return &captured;
    } catch (const Error& error) {
      tell(error.what());
      options_.capture = false;
      drop_graphs();
      return nullptr;
    }
  }

  void capture(Captured& captured, const Inputs& inputs) {
    if (!pool_) pool_.emplace(device());
    if (!graph_inputs_.defined() || graph_inputs_.device() != device()) {
      graph_inputs_ = empty({sizeof(GraphInputs)}, uint8, device());
    }
    captured.inputs = inputs;
    for (Tensor& tensor : captured.inputs.tensors) {
      tensor = empty(tensor.shape(), tensor.dtype(), device(), tensor.strides());
    }
    captured.start = rng_state();
    captured.steps = optimizer_.steps();

    const RngGuard nothing_is_drawn_yet;
    kernels::Backend& backend = kernels::backend(device());
    std::exception_ptr failure;
    backend.begin_capture();
    pool_->open();
    graph_inputs() = data_of<GraphInputs>(graph_inputs_);
    try {
      step_.launch(watched_work_on(captured.inputs, captured));
    } catch (...) {
      failure = std::current_exception();
    }
    graph_inputs() = nullptr;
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
        core().curvature ? (optimizer_.steps() - captured.steps) * core().curvature->options.probes : 0;
    const GraphInputs values{{.offset = now.offset - captured.start.offset}, {.stream = probes}, optimizer_.lr()};
    backend.copy_from_host(graph_inputs_.data(), &values, sizeof values);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].numel() > 0) {
        backend.copy_within(captured.inputs.tensors[i].data(), batch[i].data(), bytes_of(batch[i]));
      }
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

  /// Why a step is not captured. It returns false.
  bool tell(const std::string& reason) {
    if (const auto listener = std::exchange(options_.on_eager, nullptr)) listener(reason);
    return false;
  }

  Optimizer& optimizer_;
  amp::MixedPrecision amp_;
  Step step_;
  LossOf loss_of_;
  StepGraphOptions options_;
  BatchPrefetcher prefetcher_;
  std::optional<std::pair<StepResult, StepWork>> pending_;
  /// The result of the step before one that threw.
  std::optional<StepResult> unreported_;
  bool gathers_micro_batches_ = true;

  std::optional<GraphPool> pool_;
  Tensor graph_inputs_;
  std::map<Numbers, Captured> graphs_;
  Numbers known_;
  std::int64_t replays_ = 0;
};

StepGraph::StepGraph(Optimizer& optimizer, const amp::MixedPrecision& amp, LossOf loss_of,
                     const StepGraphOptions& options)
    : impl_(std::make_unique<Impl>(optimizer, amp, std::move(loss_of), options)) {}

StepGraph::~StepGraph() = default;

std::optional<StepResult> StepGraph::step(const std::vector<Tensor>& batch) {
  return impl_->step({1}, [&](std::size_t /*only*/) { return batch; });
}

std::optional<StepResult> StepGraph::step(const std::vector<double>& weights, const BatchOf& batch_of) {
  return impl_->step(weights, batch_of);
}

std::optional<StepResult> StepGraph::finish() { return impl_->finish(); }
std::int64_t StepGraph::replays() const { return impl_->replays(); }

}  // namespace halfstep::optim
