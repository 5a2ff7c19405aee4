#include "halfstep/amp/trace/trace.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>

#include "halfstep/amp/autocast/table_hook.h"
#include "halfstep/autograd/dispatch/observer.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"
#include "halfstep/core/memory.h"

namespace halfstep::amp {
namespace {

using namespace detail;

/// The larger, or NaN if either is.
double larger(double a, double b) { return std::isnan(a) || a > b ? a : b; }

/// A part at a time, so that the host never holds a whole copy.
template <class Visitor>
void for_each_value(const Tensor& tensor, const Visitor& visitor) {
  constexpr std::int64_t part = 1 << 18;
  const Tensor dense = is_dense(tensor.shape(), tensor.strides()) ? tensor : copy_of(tensor, tensor.dtype());
  for (std::int64_t first = 0; first < dense.numel(); first += part) {
    std::ranges::for_each(alias(dense, {std::min(part, dense.numel() - first)}, {1}, first).to_vector(), visitor);
  }
}

double largest_in(const Tensor& tensor) {
  double largest = 0;
  for_each_value(tensor, [&](float value) { largest = larger(largest, std::abs(value)); });
  return largest;
}

/// Makes a `TracedOp` of each op that a model calls itself. Those that it is built from count as part of it.
class Tracer final : public Observer {
 public:
  /// With a scale it measures gradients, and otherwise results.
  explicit Tracer(std::optional<double> scale = {}) : scale_(scale) {}

  void enter(Op op, const CastHook* hook) override {
    if (depth_ == 0) measure_result();
    if (depth_++ > 0 || !is_forward_) return;
    const TableHook* table = TableHook::from(hook);
    trace_.ops.push_back({module_path(), name_of(op), table != nullptr ? table->rule_for(op) : Rule::as_given});
    result_nodes_.emplace_back();
  }

  void leave() noexcept override { --depth_; }

  /// So that each op of the 16-bit pass has its match in the FP32 one.
  bool wants_layers_apart() const override { return true; }

  void reads(std::span<const Tensor> inputs) override {
    if (depth_ > 1 || !is_forward_) return;
    for (const Tensor& input : inputs) {
      if (!input.defined()) continue;
      trace_.ops.back().inputs.push_back(input.dtype());
      if (trace_.ops.back().inputs.size() == 1) trace_.ops.back().output = input.dtype();
      if (input.requires_grad() && input.impl().edge.node->is_leaf()) {
        op_of_node_.emplace(input.impl().edge.node->order, latest());
      }
    }
  }

  void computed(std::span<const Tensor> /*inputs*/, std::span<const Tensor> outputs) override {
    if (!is_forward_) return;
    const Tensor& result = outputs[0];
    trace_.ops.back().output = result.dtype();
    if (!scale_) result_ = alias(result);
    result_nodes_.back() = result.requires_grad() ? std::optional(result.impl().edge.node->order) : std::nullopt;
  }

  void kept(const Tensor& tensor) override {
    if (!is_forward_ || trace_.ops.empty()) return;
    trace_.ops.back().kept.push_back(tensor.dtype());
    const std::shared_ptr<Storage>& storage = tensor.impl().storage;
    if (storage->serial() >= first_serial_ && seen_.insert(storage->serial()).second) {
      held_.emplace_back(latest(), storage);
    }
  }

  void visit(const Node& node, std::span<const Tensor> cotangents) override {
    const auto found = op_of_node_.find(node.order);
    if (!cotangents.empty() && found != op_of_node_.end()) measure(trace_.ops[found->second].gradient, cotangents[0]);
  }

  /// Counts what is still held: a branch that the loss does not use has been freed by now.
  void end_forward(const Tensor& loss) {
    measure_result();
    is_forward_ = false;
    for (const auto& [op, weak] : held_) {
      const std::shared_ptr<Storage> storage = weak.lock();
      if (storage && storage != loss.impl().storage) {
        trace_.ops[op].kept_bytes += static_cast<std::int64_t>(storage->bytes());
      }
    }
    for (std::size_t op = 0; op < result_nodes_.size(); ++op) {
      if (result_nodes_[op]) op_of_node_.emplace(*result_nodes_[op], op);
    }
  }

  void run_backward(const Tensor& loss) {
    Pass pass = plan_backward(loss);
    const auto take = [&](std::size_t target, const Tensor& gradient) {
      const auto found = op_of_node_.find(pass.targets()[target].node->order);
      if (found != op_of_node_.end()) measure(trace_.ops[found->second].parameter_gradient, gradient);
    };
    pass.run(seeds_for(pass, {}), {.retain_graph = true, .take = take});
  }

  Trace& trace() { return trace_; }

 private:
  std::size_t latest() const { return trace_.ops.size() - 1; }

  /// Only when an op has ended is it known which result was its last.
  void measure_result() {
    if (result_.defined()) trace_.ops.back().largest = largest_in(std::exchange(result_, {}));
  }

  /// Of an op's several parameters, `range` keeps the worst.
  void measure(GradientRange& range, const Tensor& gradient) {
    constexpr double rounds_to_zero = 0x1p-25;
    constexpr double rounds_to_infinity = 65520;
    constexpr int reach = 80;
    if (!gradient.defined()) return;
    std::array<std::int64_t, 2 * reach + 1> exponents{};
    double count = 0;
    double under = 0;
    double over = 0;
    for_each_value(gradient, [&](float value) {
      if (value == 0) return;
      const double scaled = std::abs(value) * *scale_;
      ++count;
      under += scaled <= rounds_to_zero ? 1 : 0;
      over += scaled < rounds_to_infinity ? 0 : 1;
      range.largest = larger(range.largest, scaled);
      ++exponents[reach + std::clamp(std::ilogb(scaled), -reach, reach)];
    });
    range.underflow = std::max(range.underflow, under / std::max(count, 1.0));
    range.overflow = std::max(range.overflow, over / std::max(count, 1.0));
    for (int n = -reach; n <= reach; ++n) {
      if (exponents[reach + n] > 0) trace_.gradient_exponents[n] += exponents[reach + n];
    }
  }

  std::optional<double> scale_;
  Trace trace_;
  Tensor result_;
  int depth_ = 0;
  bool is_forward_ = true;
  std::uint64_t first_serial_ = Storage::next_serial();
  std::set<std::uint64_t> seen_;
  std::vector<std::pair<std::size_t, std::weak_ptr<Storage>>> held_;
  std::vector<std::optional<std::uint64_t>> result_nodes_;
  std::unordered_map<std::uint64_t, std::size_t> op_of_node_;
};

std::int64_t live_bytes_on(const std::vector<Device>& devices) {
  std::int64_t bytes = 0;
  for (const Device device : devices) bytes += memory_stats(device).live_bytes;
  return bytes;
}

Trace trace_forward(const std::function<Tensor()>& loss_of, bool& has_gradients) {
  const Rerun rerun;
  const std::vector<Device> devices = Device::all();
  const std::int64_t before = live_bytes_on(devices);
  Tracer tracer;
  const Tensor loss = loss_of();
  require_one_element("trace", loss);
  tracer.end_forward(loss);
  tracer.trace().allocated_bytes =
      live_bytes_on(devices) - before - static_cast<std::int64_t>(loss.impl().storage->bytes());
  tracer.trace().memory = memory_stats(loss.device()).now;
  has_gradients = loss.requires_grad();
  return std::move(tracer.trace());
}

Trace trace_gradients(const std::function<Tensor()>& loss_of, double scale) {
  const Rerun rerun;
  const TableHook* hook = TableHook::from(context().cast_hook.get());
  const Autocast wide = all_in_fp32(hook != nullptr ? hook->policy.model() : nullptr);
  Tracer tracer(scale);
  const Tensor loss = loss_of();
  tracer.end_forward(loss);
  tracer.run_backward(loss);
  return std::move(tracer.trace());
}

}  // namespace

Trace trace(const std::function<Tensor()>& loss_of, const TraceOptions& options) {
  require_positive("trace", "loss_scale", options.loss_scale);
  bool has_gradients = false;
  Trace result = trace_forward(loss_of, has_gradients);
  result.loss_scale = options.loss_scale;
  if (!has_gradients) return result;

  // The two passes may differ by a cast here and there, so ops are matched by module and name, in order.
  Trace exact = trace_gradients(loss_of, options.loss_scale);
  std::multimap<std::pair<std::string, std::string>, const TracedOp*> unmatched;
  for (const TracedOp& op : exact.ops) unmatched.emplace(std::pair(op.module, op.op), &op);
  for (TracedOp& op : result.ops) {
    const auto [first, end] = unmatched.equal_range({op.module, op.op});
    if (first == end) continue;
    op.gradient = first->second->gradient;
    op.parameter_gradient = first->second->parameter_gradient;
    unmatched.erase(first);
  }
  result.gradient_exponents = std::move(exact.gradient_exponents);
  return result;
}

}  // namespace halfstep::amp
