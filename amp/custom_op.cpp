#include "halfstep/amp/custom_op.h"

#include "halfstep/autograd/call.h"

namespace halfstep {
namespace {

using namespace detail;

Gradients differentiate(const OpDefinition& op, const std::vector<Shape>& shapes, const Backward& b) {
  require(op.derivative != nullptr, "{}: it has no .derivative. Give it one, or detach its inputs.", op.name);
  std::vector<Tensor> x(shapes.size());
  for (std::size_t i = 0; op.keeps_inputs && i < x.size(); ++i) x[i] = b.x(i);
  Gradients gradients = op.derivative(x, op.keeps_result ? b.y() : Tensor(), b.dy());
  require(gradients.size() == x.size(), "{}: its derivative must give a gradient for each of {} inputs, got {}",
          op.name, x.size(), gradients.size());
  for (std::size_t i = 0; i < x.size(); ++i) {
    if (!gradients[i].defined()) continue;
    require(gradients[i].shape() == shapes[i] && gradients[i].device() == b.dy().device(),
            "{}: the gradient for input {} must have shape {} on {}, got {} on {}", op.name, i, shapes[i],
            b.dy().device(), gradients[i].shape(), gradients[i].device());
  }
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
  const Call call(op_, inputs);
  std::vector<Tensor> plain;
  std::vector<Shape> shapes;
  for (const Tensor& input : call.inputs()) shapes.push_back(plain.emplace_back(alias(input)).shape());
  const Tensor result = [&] {
    Context untaped = context();
    untaped.recording = false;
    const ContextGuard guard(untaped);
    return definition_->forward(plain);
  }();
  require(result.defined() && result.device() == call.device(), "{}: its forward must give a tensor on {}", call.name(),
          call.device());
  if (!is_floating(result.dtype())) return call.unrecorded(result);
  return call.record(alias(result),
                     (definition_->keeps_inputs ? keep::inputs : 0) | (definition_->keeps_result ? keep::y : 0),
                     [op = definition_, shapes](const Backward& b) { return differentiate(*op, shapes, b); });
}

}  // namespace halfstep
