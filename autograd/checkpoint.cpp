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

/// Keeps everything, as the tape would, and a list of it.
struct Collector final : SavedTensorHooks {
  Saved keep(const Tensor& tensor) override {
    tensors.push_back(alias(tensor));
    return {tensors.back(), tensor.impl().storage->version()};
  }
  void watch(const Tensor& /*tensor*/) override {}
  void pin(const std::function<void()>& /*swap*/) override {}

  std::vector<Tensor> tensors;
};

class Checkpoint final : public SavedTensorHooks, public std::enable_shared_from_this<Checkpoint> {
 public:
  Checkpoint(const std::vector<Tensor>& tensors, CallAgain call_again) : call_again_(std::move(call_again)) {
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
    if (start_.context.saving_hooks != nullptr) start_.context.saving_hooks->watch(tensor);
    // What an op saves depends on which of its parameters are frozen.
    if (tensor.impl().is_parameter) pin_tensor(tensor, tensor.impl());
  }

  void pin(const std::function<void()>& swap) override {
    start_.swaps.push_back(swap);
    if (start_.context.saving_hooks != nullptr) start_.context.saving_hooks->pin(swap);
  }

 private:
  struct Slot final : Dropped {
    explicit Slot(std::shared_ptr<Checkpoint> owner) : owner(std::move(owner)) {}

    Tensor recompute(const char* /*user*/) override {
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
    const Rerun rerun(start_);
    context().saving_hooks = &collector;
    call_again_(inputs);
    return std::move(collector.tensors);
  }

  CallAgain call_again_;
  /// Its hooks, those of the enclosing checkpoint, are used only during the call.
  Snapshot start_;
  std::vector<Input> inputs_;
  std::vector<Expected> slots_;
  std::vector<Watched> watched_;
};

}  // namespace

CheckpointScope::CheckpointScope(const std::vector<Tensor>& tensors, CallAgain call_again)
    : outer_(context().saving_hooks) {
  if (!context().recording) return;
  hooks_ = std::make_shared<Checkpoint>(tensors, std::move(call_again));
  context().saving_hooks = hooks_.get();
}

CheckpointScope::~CheckpointScope() { context().saving_hooks = outer_; }

}  // namespace halfstep::detail
