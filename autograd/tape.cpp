#include "halfstep/autograd/tape.h"

#include <algorithm>
#include <atomic>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/dispatch/observer.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/dispatch/weight_cache.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/core/check.h"

namespace halfstep {

const Tensor& Tensor::set_requires_grad(bool on) const {
  detail::Edge& edge = impl().edge;
  if (on == requires_grad()) return *this;
  require(on || edge.node->is_leaf(), "set_requires_grad: this tensor is the result of {}, not a leaf. Call detach.",
          detail::name_of(on ? detail::Op::leaf : edge.node->op));
  require(!on || is_floating(dtype()), "set_requires_grad: only a floating tensor has a gradient, got {}. Cast it.",
          dtype());
  edge = {on ? std::make_shared<detail::Node>(detail::Op::leaf, std::span(this, 1)) : nullptr};
  impl().is_parameter = true;
  detail::mark_as_state(*this);
  return *this;
}

Tensor Tensor::grad() const {
  if (!requires_grad() || !impl().edge.node->grad.defined()) return {};
  return detail::mark_as_state(impl().edge.node->grad);
}

void Tensor::set_grad(const Tensor& gradient) const {
  require(requires_grad() && impl().edge.node->is_leaf(), "set_grad: only a leaf that requires a gradient holds one");
  require(gradient.shape() == shape() && gradient.device() == device(),
          "set_grad: a tensor of shape {} on {} needs a gradient like it, got {} on {}", shape(), device(),
          gradient.shape(), gradient.device());
  detail::Node& leaf = *impl().edge.node;
  if (!leaf.grad.defined()) ++leaf.passes;
  leaf.grad = detail::copy_of(gradient, detail::widened(dtype()), detail::dense_strides(*this));
}

void Tensor::zero_grad() const {
  if (!requires_grad()) return;
  impl().edge.node->grad = {};
  impl().edge.node->passes = 0;
}

namespace detail {
namespace {

constexpr std::size_t output_slot = 5;
std::atomic<std::uint64_t> nodes_made = 0;

bool views_the_tape(const Tensor& output, std::span<const Tensor> inputs) {
  return std::ranges::any_of(inputs, [&](const Tensor& input) {
    return input.defined() && input.requires_grad() && input.impl().storage == output.impl().storage;
  });
}

}  // namespace

Saved Saved::from(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (SavedTensorHooks* saving_hooks = context().saving_hooks) return saving_hooks->keep(tensor);
  if (std::optional<Saved> weight = saved_as_its_weight(tensor)) return std::move(*weight);
  // No version counts the writes of whoever else has the address.
  Tensor data = tensor.impl().storage->is_exposed() ? copy_of(tensor, tensor.dtype()) : alias(tensor);
  if (Observer* watching = observer()) watching->kept(data);
  Storage& storage = *data.impl().storage;
  storage.mark_saved();
  return {std::move(data), storage.version()};
}

Tensor Saved::get(const char* user) const {
  if (dropped) return alias(dropped->recompute(user));
  if (!data.defined()) return {};
  const std::uint64_t now = data.impl().storage->version();
  require(now == version,
          "{}: a tensor of shape {} was changed after the forward pass saved it (version {}, now {}). Run backward "
          "before step, assign or load_state_dict, or run the forward pass again.",
          user, data.shape(), version, now);
  Tensor tensor = alias(data);
  if (const std::shared_ptr<Storage>& backup = data.impl().storage->backup) tensor.impl().storage = backup;
  return tensor;
}

Tensor Backward::take_total(std::size_t input) const {
  return take_total_ ? take_total_(node_->inputs[input]) : Tensor();
}

Tensor Backward::x(std::size_t input) const { return load(input, node_->inputs[input]); }
Tensor Backward::x_as_its_gradient(std::size_t input) const {
  const Tensor given = x(input);
  return cast(given, gradient_dtype(given.dtype()));
}
Tensor Backward::y() const { return load(output_slot, {node_, 0}); }
Tensor Backward::constant(std::size_t index) const { return load(output_slot + 1 + index, {}); }

Tensor Backward::load(std::size_t slot, const Edge& edge) const {
  Tensor tensor = node_->saved.at(slot).get(name_of(node_->op));
  if (tensor.defined() && context().recording) tensor.impl().edge = edge;
  return tensor;
}

Node::Node(Op op, std::span<const Tensor> results) : op(op), order(nodes_made++) {
  outputs.reserve(results.size());
  for (const Tensor& result : results) {
    outputs.push_back({result.shape(), result.strides(), result.dtype(), result.device()});
  }
}

// Left to itself, a long chain would be destroyed by a recursion as deep as it is long.
Node::~Node() {
  std::vector<Edge> doomed = std::move(inputs);
  while (!doomed.empty()) {
    const std::shared_ptr<Node> node = std::move(doomed.back().node);
    doomed.pop_back();
    if (node.use_count() != 1) continue;
    for (Edge& edge : node->inputs) doomed.push_back(std::move(edge));
    node->inputs.clear();
  }
}

bool Node::gives_fp16() const { return std::ranges::count(outputs, float16, &Output::dtype) > 0; }

bool Node::reads_fp16() const {
  return std::ranges::any_of(inputs,
                             [](const Edge& in) { return in.node && in.node->outputs[in.output].dtype == float16; });
}

void Node::release(bool retain) {
  if (retain) {
    for (const Saved& entry : saved) {
      if (entry.dropped) entry.dropped->drop_again();
    }
  } else {
    saved.clear();
    derivative = nullptr;
  }
}

bool is_recorded(std::span<const Tensor> inputs) {
  return context().recording &&
         std::ranges::any_of(inputs, [](const Tensor& input) { return input.defined() && input.requires_grad(); });
}

void record(Op op, std::span<const Tensor> inputs, std::span<const Tensor> outputs, unsigned kept,
            Derivative derivative, std::span<const Tensor> constants) {
  const auto node = std::make_shared<Node>(op, outputs);
  node->derivative = std::move(derivative);
  node->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) node->inputs.push_back(input.defined() ? input.impl().edge : Edge{});

  if (kept != keep::nothing || !constants.empty()) node->saved.resize(output_slot + 1);
  for (std::size_t slot = 0; slot < std::min(inputs.size(), output_slot); ++slot) {
    if ((kept >> slot & 1U) != 0) node->saved[slot] = Saved::from(inputs[slot]);
  }
  if ((kept & keep::y) != 0) node->saved[output_slot] = Saved::from(outputs[0]);
  for (const Tensor& constant : constants) node->saved.push_back(Saved::from(constant));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!views_the_tape(outputs[i], inputs)) outputs[i].impl().storage->producer = node;
    outputs[i].impl().edge = {node, i};
  }
}

void add_to_total(Tensor& total, const Tensor& term) {
  if (!total.defined()) {
    total = counted_as(&MemoryUse::gradients, alias(term));
    return;
  }
  if (is_16_bit(total.dtype())) total = counted_as(&MemoryUse::gradients, copy_of(total, float32));
  add_into(total, term);
  total.impl().storage->mark_written();
}

void accumulate_grad(Node& leaf, const Tensor& gradient) {
  ++leaf.passes;
  if (!gradient.is(leaf.grad)) add_to_total(leaf.grad, gradient);
}

void replace_data(const Tensor& tensor, const Tensor& data, const Tensor& gradient) {
  const Edge old = tensor.impl().edge;
  tensor.impl().storage->mark_written();
  TensorImpl moved = counted_as(&MemoryUse::weights, alias(data)).impl();
  moved.is_parameter = tensor.impl().is_parameter;
  moved.role = tensor.impl().role;
  tensor.impl() = std::move(moved);
  if (!old.node) return;
  Node& leaf = *tensor.set_requires_grad().impl().edge.node;
  leaf.grad = counted_as(&MemoryUse::gradients, gradient);
  leaf.passes = old.node->passes;
}

}  // namespace detail
}  // namespace halfstep
