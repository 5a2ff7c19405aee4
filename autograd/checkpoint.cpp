// A checkpointed call is recorded like any other: only the tensors that its nodes save are dropped. The first node to
// need one runs the call again and collects what the ops save, in order. Since the graph is the plain one, captured
// parameters, nesting and higher orders need nothing more, and the gradients are the same bit for bit.
#include "halfstep/autograd/checkpoint.h"

#include <algorithm>
#include <cmath>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/core/check.h"
#include "halfstep/core/element.h"
#include "halfstep/core/random.h"
#include "halfstep/kernels/probing.h"

namespace halfstep::detail {
namespace {

/// Stands for a tensor's values: a weighted sum of a few, spread over it. It is 0 on a GPU, where a look would stall.
double fingerprint(const Tensor& tensor) {
  constexpr std::int64_t samples = 31;
  if (!tensor.device().is_cpu() || tensor.numel() == 0) return 0;
  double sum = 0;
  for (std::int64_t sample = 0; sample < samples; ++sample) {
    std::int64_t offset = 0;
    std::int64_t rest = sample * (tensor.numel() - 1) / (samples - 1);
    for (std::size_t d = 0; d < tensor.shape().size(); rest /= tensor.shape()[d++]) {
      offset += rest % tensor.shape()[d] * tensor.strides()[d];
    }
    sum += static_cast<double>(samples + sample) * std::abs(load<double>(tensor.data(), tensor.dtype(), offset));
  }
  return sum;
}

/// While it lives, the pinned state is as the call found it. Of two copies of one thing, the earlier wins.
class Rewind {
 public:
  explicit Rewind(std::vector<std::function<void()>>& swaps) : swaps_(swaps) {
    std::for_each(swaps_.rbegin(), swaps_.rend(), [](auto& swap) { swap(); });
  }
  Rewind(const Rewind&) = delete;
  Rewind& operator=(const Rewind&) = delete;
  ~Rewind() {
    for (auto& swap : swaps_) swap();
  }

 private:
  std::vector<std::function<void()>>& swaps_;
};

/// Keeps everything, as the tape would, and a list of it.
struct Collector final : Keeper {
  Saved keep(const Tensor& tensor) override {
    tensors.push_back(alias(tensor));
    return {tensors.back(), tensor.impl().storage->version()};
  }
  void watch(const Tensor& /*tensor*/) override {}
  void pin(const std::function<void()>& /*swap*/) override {}

  std::vector<Tensor> tensors;
};

class Checkpoint final : public Keeper, public std::enable_shared_from_this<Checkpoint> {
 public:
  Checkpoint(const std::vector<Tensor>& tensors, Replay replay) : replay_(std::move(replay)) {
    for (const Tensor& tensor : tensors) {
      inputs_.push_back({Saved::from(tensor), tensor.defined() && tensor.requires_grad(),
                         tensor.defined() && tensor.impl().is_parameter});
    }
  }

  Saved keep(const Tensor& tensor) override {
    const auto slot = std::make_shared<Slot>(shared_from_this());
    slots_.push_back({slot, tensor.shape(), tensor.dtype(), fingerprint(tensor)});
    return {.dropped = slot};
  }

  void watch(const Tensor& tensor) override {
    watched_.push_back({tensor.impl().storage, tensor.impl().storage->version(), tensor.shape()});
    if (context_.keeper != nullptr) context_.keeper->watch(tensor);
    // What an op saves depends on which of its parameters are frozen.
    if (tensor.impl().is_parameter) pin_tensor(tensor, tensor.impl());
  }

  void pin(const std::function<void()>& swap) override {
    swaps_.push_back(swap);
    if (context_.keeper != nullptr) context_.keeper->pin(swap);
  }

 private:
  struct Slot final : Dropped {
    explicit Slot(std::shared_ptr<Checkpoint> owner) : owner(std::move(owner)) {}

    Tensor recompute() override {
      if (!data.defined()) owner->refill();
      return data;
    }
    void drop_again() override { data = {}; }

    std::shared_ptr<Checkpoint> owner;
    Tensor data;
  };

  struct Input {
    Saved saved;
    bool requires_grad;
    bool is_parameter;
  };

  struct Expected {
    std::weak_ptr<Slot> slot;
    Shape shape;
    DType dtype;
    double print;

    /// A library may round otherwise with another number of threads. A NaN is like anything.
    bool is_like(const Tensor& tensor) const {
      return tensor.shape() == shape && tensor.dtype() == dtype &&
             !(std::abs(fingerprint(tensor) - print) > 0x1p-6 * print);
    }
  };

  struct Watched {
    std::weak_ptr<Storage> storage;
    std::uint64_t version;
    Shape shape;
  };

  void refill() {
    for (const Watched& watched : watched_) {
      const std::shared_ptr<Storage> storage = watched.storage.lock();
      require(!storage || storage->version() == watched.version,
              "checkpoint: a tensor of shape {} was changed after the forward pass used it, so that pass cannot be run "
              "again. Run backward before step, assign or load_state_dict.",
              watched.shape);
    }
    const std::vector<Tensor> tensors = run_again();
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      require(i < tensors.size() && slots_[i].is_like(tensors[i]),
              "checkpoint: the callable did other work when it was run again, from saved tensor {} of {} on, so the "
              "gradient would be wrong. Has something that it captures by reference changed? Capture that by value, or "
              "pass it: hs::checkpoint(f, x, other).",
              i + 1, slots_.size());
    }
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      if (const std::shared_ptr<Slot> slot = slots_[i].slot.lock()) slot->data = tensors[i];
    }
  }

  std::vector<Tensor> run_again() {
    std::vector<Tensor> inputs;
    for (const Input& input : inputs_) {
      inputs.push_back(input.saved.get("checkpoint"));
      if (input.requires_grad) inputs.back().set_requires_grad();
      if (inputs.back().defined()) inputs.back().impl().is_parameter = input.is_parameter;  // O2 and O3 go by it.
    }
    Collector collector;
    const ContextGuard guard(
        {.replaying = true, .cast_hook = context_.cast_hook, .scope = context_.scope, .keeper = &collector});
    const kernels::Probing as_at_first(was_probing_);
    const Rewind rewind(swaps_);
    const RngGuard rng_guard;
    set_rng_state(rng_);
    replay_(inputs);
    return std::move(collector.tensors);
  }

  Replay replay_;
  /// As it was at the call. Its keeper, the enclosing checkpoint, is used only during the call.
  Context context_ = context();
  RngState rng_ = rng_state();
  bool was_probing_ = kernels::Probing::is_on();
  std::vector<Input> inputs_;
  std::vector<Expected> slots_;
  std::vector<Watched> watched_;
  std::vector<std::function<void()>> swaps_;
};

}  // namespace

CheckpointScope::CheckpointScope(const std::vector<Tensor>& tensors, Replay replay) : outer_(context().keeper) {
  if (!context().recording) return;
  keeper_ = std::make_shared<Checkpoint>(tensors, std::move(replay));
  context().keeper = keeper_.get();
}

CheckpointScope::~CheckpointScope() { context().keeper = outer_; }

}  // namespace halfstep::detail
