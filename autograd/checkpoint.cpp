// A checkpointed call is recorded like any other: only the tensors that its nodes save are dropped. The first node to
// need one runs the call again and collects what the ops save, in order. Since the graph is the plain one, captured
// parameters, nesting and higher orders need nothing more, and the gradients are the same bit for bit.
#include "halfstep/autograd/checkpoint.h"

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/core/check.h"
#include "halfstep/core/random.h"
#include "halfstep/kernels/probing.h"

namespace halfstep::detail {
namespace {

/// Keeps everything, as the tape would, and a list of it.
struct Collector final : Keeper {
  Saved keep(const Tensor& tensor) override {
    tensors.push_back(alias(tensor));
    return {tensors.back(), tensor.impl().storage->version()};
  }
  void watch(const Tensor& /*tensor*/) override {}

  std::vector<Tensor> tensors;
};

class Checkpoint final : public Keeper, public std::enable_shared_from_this<Checkpoint> {
 public:
  Checkpoint(const std::vector<Tensor>& tensors, Replay replay) : replay_(std::move(replay)) {
    for (const Tensor& tensor : tensors) {
      inputs_.push_back({Saved::from(tensor), tensor.defined() && tensor.requires_grad()});
    }
  }

  Saved keep(const Tensor& tensor) override {
    const auto slot = std::make_shared<Slot>(shared_from_this());
    slots_.push_back({slot, tensor.shape(), tensor.dtype()});
    return {.dropped = slot};
  }

  void watch(const Tensor& tensor) override {
    watched_.push_back({tensor.impl().storage, tensor.impl().storage->version(), tensor.shape()});
    if (context_.keeper != nullptr) context_.keeper->watch(tensor);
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
  };

  struct Expected {
    std::weak_ptr<Slot> slot;
    Shape shape;
    DType dtype;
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
      require(i < tensors.size() && tensors[i].shape() == slots_[i].shape && tensors[i].dtype() == slots_[i].dtype,
              "checkpoint: the callable did other work when it was run again, from saved tensor {} of {} on. It must "
              "depend only on its inputs and on state that stays the same until backward, train() and eval() included.",
              i + 1, slots_.size());
    }
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      if (const std::shared_ptr<Slot> slot = slots_[i].slot.lock()) slot->data = tensors[i];
    }
  }

  std::vector<Tensor> run_again() const {
    std::vector<Tensor> inputs;
    for (const Input& input : inputs_) {
      inputs.push_back(input.saved.get("checkpoint"));
      if (input.requires_grad) inputs.back().set_requires_grad();
    }
    Collector collector;
    const ContextGuard guard(
        {.replaying = true, .cast_hook = context_.cast_hook, .scope = context_.scope, .keeper = &collector});
    const kernels::Probing as_at_first(was_probing_);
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
};

}  // namespace

CheckpointScope::CheckpointScope(const std::vector<Tensor>& tensors, Replay replay) : outer_(context().keeper) {
  if (!context().recording) return;
  keeper_ = std::make_shared<Checkpoint>(tensors, std::move(replay));
  context().keeper = keeper_.get();
}

CheckpointScope::~CheckpointScope() { context().keeper = outer_; }

}  // namespace halfstep::detail
