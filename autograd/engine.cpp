#include "halfstep/autograd/engine.h"

#include <algorithm>
#include <array>
#include <utility>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/dispatch/observer.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/op_scaling.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"

namespace halfstep::detail {
namespace {

/// In place, unless the total has yet to be widened to `dtype`.
void add_off_the_tape(Tensor& total, const Tensor& gradient, DType dtype) {
  const std::array terms = {total, gradient};
  if (total.dtype() != dtype) total = empty(total.shape(), dtype, total.device(), dense_strides(total));
  map_into(total, kernels::formula::Add(), dtype, std::array{view_of(terms[0]), view_of(gradient, total.shape())});
  if (Observer* watching = observer()) watching->computed(terms, {&total, 1});
}

}  // namespace

Pass::Pass(const char* caller, std::vector<Tensor> outputs, const std::optional<std::vector<Tensor>>& inputs)
    : caller_(caller), outputs_(std::move(outputs)) {
  // Nothing older than the oldest target can lead to one.
  std::uint64_t oldest = inputs ? UINT64_MAX : 0;
  for (const Tensor& input : inputs.value_or(std::vector<Tensor>())) {
    targets_.push_back(input.impl().edge);
    if (input.requires_grad()) oldest = std::min(oldest, targets_.back().node->order);
  }
  find_nodes(oldest);
  for (const Visit& visit : visits_) {
    if (!inputs && visit.node->is_leaf()) targets_.push_back({visit.node});
  }
  plan();
}

void Pass::find_nodes(std::uint64_t oldest) {
  const auto meet = [&](const std::shared_ptr<Node>& node) {
    if (node && node->order >= oldest && index_.emplace(node.get(), 0).second) visits_.push_back({node});
  };
  for (const Tensor& output : outputs_) meet(output.impl().edge.node);
  for (std::size_t next = 0; next < visits_.size(); ++next) {  // NOLINT(modernize-loop-convert): `meet` appends.
    for (const Edge& edge : visits_[next].node->inputs) meet(edge.node);
  }
  std::ranges::sort(visits_, {}, [](const Visit& visit) { return visit.node->order; });
  for (std::size_t i = 0; i < visits_.size(); ++i) index_[visits_[i].node.get()] = i;
}

void Pass::plan() {
  for (std::size_t t = 0; t < targets_.size(); ++t) {
    if (reaches(t)) visits_[index_[targets_[t].node.get()]].targets.push_back(t);
  }
  for (Visit& visit : visits_) {
    const Node& node = *visit.node;
    for (const Edge& edge : node.inputs) {
      Visit* input = visit_if_needed(edge);
      if (input == nullptr) continue;
      visit.runs = true;
      ++input->users;
    }
    require(!visit.runs || !node.is_freed(),
            "{}: an earlier backward pass has freed this graph, from its {} on. Give that pass {{.retain_graph = "
            "true}}, run the forward pass again, or detach what is carried over from an earlier step.",
            caller_, name_of(node.op));
    if (node.failure.defined() && (failures_.empty() || !failures_.back().is(node.failure))) {
      failures_.push_back(node.failure);
    }
    if (!visit.runs && visit.targets.empty()) continue;
    holds_fp16_ = holds_fp16_ || node.gives_fp16();
  }
}

Pass::Visit* Pass::visit_if_needed(const Edge& edge) {
  const auto found = index_.find(edge.node.get());
  if (found == index_.end()) return nullptr;
  Visit& visit = visits_[found->second];
  return visit.runs || !visit.targets.empty() ? &visit : nullptr;
}

Tensor Pass::gradient_of(const Edge& target) {
  Visit* visit = visit_if_needed(target);
  if (visit != nullptr) join_parts(*visit);
  return visit != nullptr && !visit->cotangents.empty() ? visit->cotangents[target.output] : Tensor();
}

// A leaf's gradient is summed in FP32 at least. An integer's is only on its way to an error.
DType Pass::gradient_dtype(const Edge& edge) const {
  const DType own = edge.node->outputs[edge.output].dtype;
  if (is_second_order_ && edge.node->has_long_tail) return bfloat16;
  return edge.node->is_leaf() || (options_.scales_each_op && own == float16) ? widened(own) : own;
}

// Parts wait until they are as large as the whole, so they take at most twice its memory.
void Pass::add_part(const Edge& edge, const Range& range, Tensor gradient) {
  Visit* visit = visit_if_needed(edge);
  if (visit == nullptr || !gradient.defined()) return;
  visit->parts.resize(edge.node->outputs.size());
  Parts& parts = visit->parts[edge.output];
  parts.elements += gradient.numel();
  parts.gradients.push_back(std::move(gradient));
  parts.ranges.push_back(range);
  if (parts.elements >= edge.node->outputs[edge.output].shape.numel()) join_parts(*visit);
}

void Pass::join_parts(Visit& visit) {
  const std::vector<Parts> all = std::exchange(visit.parts, {});
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].gradients.empty()) continue;
    const Edge edge{visit.node, i};
    const DType dtype = is_floating(gradient_dtype(edge)) ? gradient_dtype(edge) : all[i].gradients[0].dtype();
    add_cotangent(edge, place_in_ranges(all[i].gradients, all[i].ranges, visit.node->outputs[i], dtype));
  }
}

void Pass::add_cotangent(const Edge& edge, Tensor gradient) {
  Visit* visit = visit_if_needed(edge);
  if (visit == nullptr || !gradient.defined()) return;
  if (Observer* watching = observer()) watching->visit(*edge.node, {});
  const Node::Output& output = edge.node->outputs[edge.output];
  const DType dtype = gradient_dtype(edge);
  visit->cotangents.resize(edge.node->outputs.size());
  Tensor& total = visit->cotangents[edge.output];
  const auto is_spare = [](const Tensor& t) {
    return !context().recording && t.is_sole_owner() && is_dense(t.shape(), t.strides());
  };
  // A 16-bit gradient is widened as it is added, with no copy. If it stays alone, that waits until it is unscaled.
  const bool fits = gradient.shape() == output.shape && widened(gradient.dtype()) == dtype;
  if (fits && !total.defined() && edge.node->is_leaf()) {
    total = std::move(gradient);
    return;
  }
  if (total.defined() && total.dtype() != dtype && is_floating(dtype)) {
    if (fits && !context().recording) return add_off_the_tape(total, gradient, dtype);
    total = cast(total, dtype);
  }
  if (fits && total.defined() && is_spare(total)) return add_off_the_tape(total, gradient, dtype);

  gradient = sum_to(gradient, output.shape, is_floating(dtype) ? dtype : gradient.dtype());
  if (!total.defined()) {
    total = std::move(gradient);
    return;
  }
  if (!is_spare(total)) std::swap(total, gradient);
  if (is_spare(total)) {
    add_off_the_tape(total, gradient, total.dtype());
  } else {
    total = total + gradient;
  }
}

// A leaf's gradient never enters FP16, so it has no say.
void Pass::lift(std::span<Tensor> seeds) {
  std::vector<Tensor> pending(seeds.begin(), seeds.end());
  for (Visit& visit : visits_) {
    join_parts(visit);
    if (visit.runs) pending.insert(pending.end(), visit.cotangents.begin(), visit.cotangents.end());
  }
  const Tensor factor = std::exchange(options_.lift, {})(pending);
  const auto multiply = [&](std::span<Tensor> gradients) {
    for (Tensor& gradient : gradients) {
      if (gradient.defined()) gradient = rescale(gradient, factor, widened(gradient.dtype()));
    }
  };
  multiply(seeds);
  for (Visit& visit : visits_) multiply(visit.cotangents);
}

void Pass::complete(Visit& visit) {
  if (visit.targets.empty()) return;
  if (options_.on_complete) options_.on_complete(*visit.node, gradient_of({visit.node}));
  if (!options_.take || !visit.node->is_leaf() || visit.targets.size() > 1) return;
  Tensor gradient = gradient_of({visit.node});
  visit.cotangents.clear();
  if (gradient.defined()) options_.take(visit.targets[0], std::move(gradient));
}

Gradients Pass::differentiate(const Visit& visit) {
  const Node& node = *visit.node;
  if (Observer* watching = observer()) watching->visit(node, visit.cotangents);
  std::vector<bool> wanted;
  for (const Edge& edge : node.inputs) wanted.push_back(visit_if_needed(edge) != nullptr);
  if (options_.scales_each_op && !(is_second_order_ && node.has_long_tail)) {
    return differentiate_scaled(visit.node, visit.cotangents, wanted, options_.op_scale);
  }
  const auto take_total = [this](const Edge& edge) {
    Visit* input = visit_if_needed(edge);
    const bool has_any = input != nullptr && !input->cotangents.empty() && !edge.node->is_leaf();
    return has_any ? std::exchange(input->cotangents[edge.output], {}) : Tensor();
  };
  return node.derivative(Backward(visit.node, visit.cotangents, wanted, /*stays_wide=*/false, take_total));
}

std::vector<Tensor> Pass::run(std::vector<Tensor> seeds, PassOptions options) {
  options_ = std::move(options);
  is_second_order_ = options_.create_graph || runs_any(&Node::is_from_backward);
  const ContextGuard guard({.recording = options_.create_graph, .in_backward = true});
  if (options_.lift && std::ranges::count(outputs_, float16, &Tensor::dtype) > 0) lift(seeds);
  for (std::size_t i = 0; i < outputs_.size(); ++i) add_cotangent(outputs_[i].impl().edge, std::move(seeds[i]));
  for (std::size_t t = 0; options_.on_complete && t < targets_.size(); ++t) {
    if (!reaches(t)) options_.on_complete(*targets_[t].node, {});
  }
  for (Visit& visit : visits_) {
    if (visit.users == 0) complete(visit);
  }

  // Going backwards in time, every user of a node's outputs has run before the node does.
  for (std::size_t left = visits_.size(); left > 0; --left) {
    Visit* visit = &visits_[left - 1];
    if (!visit->runs) continue;
    Node& node = *visit->node;
    join_parts(*visit);
    if (options_.lift && !visit->cotangents.empty() && node.reads_fp16()) lift({});
    Gradients gradients = visit->cotangents.empty() ? Gradients() : differentiate(*visit);
    node.release(options_.retain_graph);
    if (visit->targets.empty()) visit->cotangents.clear();
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      node.range ? add_part(node.inputs[i], *node.range, std::move(gradients[i]))
                 : add_cotangent(node.inputs[i], std::move(gradients[i]));
    }
    for (const Edge& edge : node.inputs) {
      if (Visit* input = visit_if_needed(edge); input != nullptr && --input->users == 0) complete(*input);
    }
  }

  std::vector<Tensor> results;
  for (const Edge& target : targets_) results.push_back(gradient_of(target));
  for (Visit& visit : visits_) visit.cotangents.clear();
  return results;
}

void Pass::free_graph() {
  for (const Visit& visit : visits_) {
    if (visit.runs) visit.node->release(/*retain=*/false);
  }
}

}  // namespace halfstep::detail
