#include "halfstep/amp/overflow/nan_tracer.h"

#include <algorithm>
#include <cmath>

#include "halfstep/amp/autocast/dispatch_table.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/cast.h"

namespace halfstep::detail {
namespace {

using Kind = Origin::Kind;

bool is_clean(const Tensor& tensor) {
  return !tensor.defined() || !is_floating(tensor.dtype()) || finite_check({&tensor, 1}, tensor.device()).item() == 0;
}

bool holds_nan(const Tensor& tensor) {
  return std::ranges::any_of(tensor.to_vector(), [](float value) { return std::isnan(value); });
}

std::uint64_t serial_of(const Tensor& tensor) { return tensor.impl().storage->serial(); }

/// The others only pass values on, or write a number that they were given, as a mask does.
bool can_overflow(Op op) { return op == Op::cast || !(only_moves(op) || op == Op::cat || op == Op::where); }

}  // namespace

void NanTracer::enter(Op op, const CastHook* /*hook*/) {
  if (running_.empty()) called_ = {module_path(), op};
  running_.push_back(op);
}

void NanTracer::visit(const Node& node, std::span<const Tensor> /*cotangents*/) {
  // A leaf's gradient is summed in FP32, so the op that has just sent one stays responsible for it.
  if (const auto found = sites_.find(node.order); found != sites_.end()) visited_ = found->second;
  if (!visited_) visited_ = called_;
}

Origin NanTracer::here(Kind kind, const Tensor& tensor) const {
  return {kind, in_backward() ? *visited_ : called_, in_backward(), tensor.shape()};
}

std::optional<Origin> NanTracer::origin_of(const Tensor& tensor) const {
  if (is_clean(tensor)) return std::nullopt;
  const auto found = origins_.find(serial_of(tensor));
  return found != origins_.end() ? found->second
                                 : here(holds_nan(tensor) ? Kind::given_nan : Kind::given_infinity, tensor);
}

// A view has no precision of its own, so the op that made its values answers for their gradient.
void NanTracer::note_node(std::span<const Tensor> inputs, const Tensor& output) {
  if (!output.requires_grad()) return;
  if (in_backward()) {  // A pass with create_graph. The op that it differentiates answers for the higher orders too.
    sites_.emplace(output.impl().edge.node->order, *visited_);
    return;
  }
  const bool is_view = only_moves(called_.op) && inputs[0].requires_grad();
  const auto source = is_view ? sites_.find(inputs[0].impl().edge.node->order) : sites_.end();
  sites_.emplace(output.impl().edge.node->order, source != sites_.end() ? source->second : called_);
}

void NanTracer::computed(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  for (const Tensor& output : outputs) {
    note_node(inputs, output);
    const bool is_in_place = output.is(inputs[0]);
    if (!is_in_place && inputs[0].defined() && serial_of(output) == serial_of(inputs[0])) continue;  // A view.
    if (is_clean(output)) continue;

    std::optional<Origin> origin;
    for (const Tensor& input : inputs) {
      if (input.is(output) && !origins_.contains(serial_of(input))) continue;  // It was finite until now.
      const std::optional<Origin> other = origin_of(input);
      if (other && (!origin || other->kind > origin->kind)) origin = other;
    }
    if (!origin) {
      // A 16-bit kernel may have made its NaN of an infinity that it never stored.
      const bool overflowed = is_16_bit(output.dtype()) && (running_.empty() || can_overflow(running_.back()));
      origin = here(overflowed ? Kind::overflow : (holds_nan(output) ? Kind::nan : Kind::infinity), output);
      if (overflowed && !first_overflow_) first_overflow_ = origin;
    }
    latest_ = origins_.insert_or_assign(serial_of(output), *origin).first->second;
  }
}

void NanTracer::require_finite(const Tensor& tensor) {
  const std::optional<Origin> origin = origin_of(tensor);
  if (!origin) return;
  latest_ = origin;
  throw NotFinite("a result is not finite");
}

void NanTracer::require_sound(const Tensor& result) {
  if (!is_sound(result)) require_finite(result);
  if (!first_overflow_) return;
  latest_ = first_overflow_;
  throw NotFinite("an op has overflowed");
}

bool is_sound(const Tensor& result) {
  return is_clean(result) || std::ranges::all_of(result.to_vector<double>(), [](double x) { return x < INFINITY; });
}

void OverflowWatch::computed(std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
  // A weight's copy shows in the result of the op that reads it.
  const bool copies_weight =
      inputs.size() == 1 && inputs[0].impl().is_parameter && !running_.empty() && rule_of(running_.back()) == Rule::low;
  if (running_.empty() || !can_overflow(running_.back()) || copies_weight) return;
  for (const Tensor& output : outputs) {
    if (output.dtype() != float16) continue;
    if (!waiting_.empty() && waiting_[0].device() != output.device()) check_waiting();
    waiting_.push_back(alias(output));
    waiting_elements_ += output.numel();
  }
  if (waiting_elements_ > (1 << 18)) check_waiting();
}

void OverflowWatch::check_waiting() {
  if (!waiting_.empty()) checks_.push_back(finite_check(waiting_, waiting_[0].device()));
  waiting_.clear();
  waiting_elements_ = 0;
}

bool OverflowWatch::saw_any() {
  check_waiting();
  return !all_finite(checks_);
}

}  // namespace halfstep::detail
