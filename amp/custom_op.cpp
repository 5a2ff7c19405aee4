#include "halfstep/amp/custom_op.h"

#include <cmath>
#include <cstring>
#include <set>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/core/capture.h"
#include "halfstep/core/random.h"

namespace halfstep {
namespace {

using namespace detail;

/// Runs the user's `part` of an op, and throws if it changed an argument, which other ops read too. A write through a
/// pointer shows against the backup that `data_ptr` makes of a saved tensor; a GPU is not made to wait for that.
template <class Part>
auto without_changing(const OpDefinition& op, std::vector<Tensor> arguments, const Part& part) {
  std::erase_if(arguments, [](const Tensor& argument) { return !argument.defined(); });
  std::vector<std::pair<std::uint64_t, bool>> before;
  for (Tensor& argument : arguments) {
    argument = alias(argument);  // A second view, so that the backup is not thought needless.
    Storage& storage = *argument.impl().storage;
    before.emplace_back(storage.version(), storage.device().is_cpu() && !storage.is_exposed());
    if (before.back().second) storage.mark_saved();
  }
  auto result = part();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Storage& storage = *arguments[i].impl().storage;
    const auto [version, is_watched] = before[i];
    const bool differs = is_watched && storage.backup && storage.bytes() > 0 &&
                         std::memcmp(storage.data(), storage.backup->data(), storage.bytes()) != 0;
    require(storage.version() == version && !differs,
            "{}: it wrote into an argument of shape {}, which other ops read too. Write into a new tensor, such as "
            "hs::clone(x).",
            op.name, arguments[i].shape());
  }
  return result;
}

double largest_magnitude(const Tensor& x) { return x.numel() > 0 ? amax(abs(detach(x))).item() : 0; }

/// A loss scale cancels only if doubling dy doubles the gradients. This returns false if it cannot tell.
bool check_linear(const OpDefinition& op, const Gradients& once, const Gradients& doubled) {
  const ContextGuard plain({.recording = false});
  bool can_tell = false;
  for (std::size_t i = 0; i < std::min(once.size(), doubled.size()); ++i) {
    if (!once[i].defined() || !doubled[i].defined()) continue;
    const double size = largest_magnitude(once[i]);
    const double error = largest_magnitude(doubled[i] - 2 * once[i]);
    if (!std::isfinite(error)) return false;
    require(error <= 0.01 * size + 1e-6,  // FP16 rounds coarsely below 1e-6.
            "{}: its derivative is not linear in dy, which carries the loss scale in FP16, so the gradient for input "
            "{} would depend on that scale. To clip gradients, call hs::optim::clip_grad_norm after backward; or use "
            "hs::bfloat16, which is not scaled.",
            op.name, i);
    can_tell = can_tell || size > 0;
  }
  return can_tell;
}

/// What a derivative knows of its call.
struct CustomCall {
  Op id;
  std::vector<Shape> shapes;
  bool is_scaled;
};

Gradients differentiate(const OpDefinition& op, const CustomCall& call, const Backward& b) {
  const std::vector<Shape>& shapes = call.shapes;
  require(op.derivative != nullptr, "{}: it has no .derivative. Give it one, or detach its inputs.", op.name);
  std::vector<Tensor> x(shapes.size());
  for (std::size_t i = 0; op.keeps_inputs && i < x.size(); ++i) x[i] = b.x(i);
  const Tensor y = op.keeps_result ? b.y() : Tensor();
  std::vector<Tensor> arguments = x;
  arguments.insert(arguments.end(), {y, b.dy()});

  thread_local std::set<Op> known_linear;
  Gradients doubled;
  if (call.is_scaled && !known_linear.contains(call.id) && graph_inputs() == nullptr) {
    const ContextGuard plain({.recording = false});
    const RngGuard same_draws;
    doubled = without_changing(op, arguments, [&] { return op.derivative(x, y, 2 * b.dy()); });
  }
  Gradients gradients = without_changing(op, arguments, [&] { return op.derivative(x, y, b.dy()); });
  require(gradients.size() == x.size(), "{}: its derivative must give a gradient for each of {} inputs, got {}",
          op.name, x.size(), gradients.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    if (!gradients[i].defined()) continue;
    require(gradients[i].shape() == shapes[i] && gradients[i].device() == b.dy().device(),
            "{}: the gradient for input {} must have shape {} on {}, got {} on {}", op.name, i, shapes[i],
            b.dy().device(), gradients[i].shape(), gradients[i].device());
  }
  if (check_linear(op, gradients, doubled)) known_linear.insert(call.id);
  return gradients;
}

}  // namespace

CustomOp::CustomOp(OpDefinition definition)
    : definition_(std::make_shared<OpDefinition>(std::move(definition))),
      op_(register_op(definition_->name, static_cast<std::uint8_t>(definition_->rule))) {
  require(definition_->forward != nullptr, "{}: it has no .forward", definition_->name);
}

Tensor CustomOp::operator()(const std::vector<Tensor>& inputs) const {
  require(!inputs.empty() && inputs.size() <= 5, "{}: an op takes 1 to 5 tensors, got {}", name_of(op_), inputs.size());
  const std::shared_ptr<const CastHook> hook = context().cast_hook;
  const Call call(op_, inputs);
  const bool is_scaled = call.dtype() == float16 || (hook && hook->choose(Op::matmul, {}, float32) == float16);
  std::vector<Tensor> plain;
  std::vector<Shape> shapes;
  for (const Tensor& input : call.inputs()) shapes.push_back(plain.emplace_back(alias(input)).shape());
  const Tensor result = [&] {
    Context untaped = context();
    untaped.recording = false;
    const ContextGuard guard(untaped);
    return without_changing(*definition_, plain, [&] { return definition_->forward(plain); });
  }();
  require(result.defined() && result.device() == call.device(), "{}: its forward must give a tensor on {}", call.name(),
          call.device());
  // The kernel has done with its pointer to a new result.
  if (const std::shared_ptr<Storage>& storage = result.impl().storage; storage.use_count() == 1) {
    storage->set_lent(false);
    storage->backup.reset();
  }
  if (!is_floating(result.dtype())) return call.unrecorded(result);
  return call.record(alias(result),
                     (definition_->keeps_inputs ? keep::inputs : 0) | (definition_->keeps_result ? keep::y : 0),
                     [op = definition_, made = CustomCall{op_, shapes, is_scaled}](const Backward& b) {
                       return differentiate(*op, made, b);
                     });
}

}  // namespace halfstep
