// The tape is a graph of nodes, one for each recorded op, that point at the nodes of their inputs.
//
// Nothing points the other way. A node saves tensors as bare data, its own output too, and puts them back on the tape
// only while its derivative runs. So there are no cycles, and a graph is freed with the last tensor that uses it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/dispatch/op.h"
#include "halfstep/core/tensor.h"

namespace halfstep::detail {

/// A saved tensor that a checkpoint or the cache of casts has dropped, and computes again when asked.
struct Dropped {
  virtual ~Dropped() = default;
  virtual Tensor recompute(const char* user) = 0;
  virtual void drop_again() = 0;
};

struct Saved {
  /// Keeps `tensor` itself, or hands it to the checkpoint that is running.
  static Saved from(const Tensor& tensor);
  /// The data, off the tape. It throws if it has been written since; `user` names the op for that message.
  Tensor get(const char* user) const;

  Tensor data = {};
  std::uint64_t version = 0;
  std::shared_ptr<Dropped> dropped = {};
};

/// A checkpoint, as ops see it.
struct SavedTensorHooks {
  virtual ~SavedTensorHooks() = default;
  virtual Saved keep(const Tensor& tensor) = 0;
  /// Tells it that an op read `tensor`, which must therefore stay as it is.
  virtual void watch(const Tensor& tensor) = 0;
  /// Tells it of state that the call depends on and that may change. `swap` exchanges that with a copy from now.
  virtual void pin(const std::function<void()>& swap) = 0;

  /// When the call is run again, the handle `tensor` will be `then`.
  void pin_tensor(const Tensor& tensor, const TensorImpl& then) {
    pin([tensor, other = then]() mutable { std::swap(tensor.impl(), other); });
  }
};

/// What an op's derivative needs: bit i for input i, and one for the first output.
namespace keep {
inline constexpr unsigned nothing = 0;
inline constexpr unsigned x0 = 1;
inline constexpr unsigned x1 = 2;
inline constexpr unsigned x2 = 4;
/// All of them, of which there may be five.
inline constexpr unsigned inputs = 31;
inline constexpr unsigned y = 32;
}  // namespace keep

/// What a derivative is given. Under create_graph the tensors are on the tape, so the ops that it calls are recorded
/// and can be differentiated in their turn.
class Backward {
 public:
  Backward(const std::shared_ptr<Node>& node, std::span<const Tensor> cotangents, const std::vector<bool>& wanted,
           bool stays_wide = false, std::function<Tensor(const Edge&)> take_total = {})
      : node_(node),
        cotangents_(cotangents),
        wanted_(wanted),
        stays_wide_(stays_wide),
        take_total_(std::move(take_total)) {}

  /// The gradient for an output. Of several, those that nothing used are undefined.
  const Tensor& dy(std::size_t output = 0) const { return cotangents_[output]; }
  bool wants(std::size_t input) const { return wanted_[input]; }
  /// The dtype that the engine will give the gradient of a tensor of `dtype`, for a rule that can make it at once.
  DType gradient_dtype(DType dtype) const { return stays_wide_ && dtype == float16 ? float32 : dtype; }

  /// What other users have added to an input's gradient so far, which may be undefined. A rule that takes it must add
  /// it to its own result. A kernel does that for less than the engine could.
  Tensor take_total(std::size_t input) const;

  Tensor x(std::size_t input) const;
  /// The same in its `gradient_dtype`, for a kernel that gives the gradient in the input's own dtype.
  Tensor x_as_its_gradient(std::size_t input) const;
  Tensor y() const;
  Tensor constant(std::size_t index) const;

 private:
  Tensor load(std::size_t slot, const Edge& edge) const;

  const std::shared_ptr<Node>& node_;
  std::span<const Tensor> cotangents_;
  const std::vector<bool>& wanted_;
  bool stays_wide_;
  std::function<Tensor(const Edge&)> take_total_;
};

/// A gradient for each input, where an undefined or missing one means zero. The engine sums each over the dimensions
/// that its input was broadcast along, and gives it that input's dtype.
using Gradients = std::vector<Tensor>;
using Derivative = std::function<Gradients(const Backward&)>;

/// The positions of one dimension that a slice shows.
struct Range {
  Tensor of(const Tensor& x) const;

  std::size_t dim;
  std::int64_t start;
  std::int64_t length;
  std::int64_t step;
};

struct Node {
  struct Output {
    Shape shape;
    Shape strides;
    DType dtype;
    Device device;
  };

  Node(Op op, std::span<const Tensor> results);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  bool is_leaf() const { return op == Op::leaf; }
  bool is_freed() const { return !is_leaf() && !derivative; }
  bool gives_fp16() const;
  bool reads_fp16() const;
  /// After a backward pass: frees what was saved or, if the graph is retained, only what can be recomputed.
  void release(bool retain);

  Op op;
  /// Its place on the tape, which is after all of its inputs.
  std::uint64_t order;
  std::vector<Edge> inputs;
  std::vector<Output> outputs;
  /// Five inputs, the output, then constants.
  std::vector<Saved> saved;
  Derivative derivative;

  /// Of a slice. Its derivative gives only that part of the input's gradient, and the engine puts the parts together.
  std::optional<Range> range;

  /// Marks a cast that Autocast made to FP16, which only a scaler may differentiate.
  bool needs_scaler = false;
  /// It makes the logits of many classes, or leads to their weight. Their curvatures lie further apart than any scale
  /// could fit into FP16, so in a pass with or through `create_graph` its gradient is BF16.
  bool has_long_tail = false;
  bool is_from_autocast = context().in_autocast;
  /// It was recorded by a backward pass, so its outputs are, or lead to, gradients.
  bool is_from_backward = context().in_backward;
  /// On a gradient from a scaler's create_graph pass: a device scalar that is not 0 if that pass went wrong.
  Tensor failure;

  // A leaf's accumulated gradient, and the number of backward passes in it.
  Tensor grad;
  std::int64_t passes = 0;
};

/// Whether an op on these tensors goes on the tape.
bool is_recorded(std::span<const Tensor> inputs);

/// Puts fresh `outputs` on the tape. The derivative must capture no tensor; it gets them from `Backward`.
void record(Op op, std::span<const Tensor> inputs, std::span<const Tensor> outputs, unsigned kept,
            Derivative derivative, std::span<const Tensor> constants = {});

/// A term may become the total, so it must have no other user. A 16-bit total is widened, and loses no small term.
void add_to_total(Tensor& total, const Tensor& term);

/// Counts a pass, and adds its gradient to the leaf's, unless it is that already. It must be in the leaf's layout.
void accumulate_grad(Node& leaf, const Tensor& gradient);

/// Gives a tensor other data, and a gradient to go with it, under every handle to it.
void replace_data(const Tensor& tensor, const Tensor& data, const Tensor& gradient);

}  // namespace halfstep::detail
