#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "halfstep/autograd/tape.h"

namespace halfstep::detail {

struct PassOptions {
  bool create_graph = false;
  bool retain_graph = false;
  /// Keeps gradients in FP32 between ops, and gives each FP16 kernel a scale of its own; see op_scaling.h.
  bool scales_each_op = false;
  /// If defined, a scalar that multiplies those scales.
  Tensor op_scale = {};
  /// Is shown the gradients that are under way, just before the first of them enters FP16. It returns a scalar, by
  /// which all are multiplied from then on.
  std::function<Tensor(const std::vector<Tensor>& pending)> lift = {};
  /// Is told each target's gradient as soon as nothing more will be added to it.
  std::function<void(const Node& target, const Tensor& gradient)> on_complete = {};
  /// Is then given a leaf's gradient for good, with its place among the targets, and `run` does not return it. A leaf
  /// that is a target twice is not given.
  std::function<void(std::size_t target, Tensor gradient)> take = {};
};

/// Zeros in the shape and layout of `like`, plus each part in its range. It and slicing are each other's derivative.
Tensor place_in_ranges(const std::vector<Tensor>& parts, const std::vector<Range>& ranges, const Node::Output& like,
                       DType dtype);

/// One walk back along the tape. Constructing it finds the nodes and changes nothing, so a caller can inspect the
/// graph, and refuse it, before anything runs.
class Pass {
 public:
  /// The targets are `inputs` or, without them, every leaf that is reached. `caller` is for messages.
  Pass(const char* caller, std::vector<Tensor> outputs, const std::optional<std::vector<Tensor>>& inputs);

  const char* caller() const { return caller_; }
  const std::vector<Tensor>& outputs() const { return outputs_; }
  const std::vector<Edge>& targets() const { return targets_; }
  bool reaches(std::size_t target) const { return index_.contains(targets_[target].node.get()); }

  /// Whether any gradient will be held in FP16.
  bool holds_fp16() const { return holds_fp16_; }
  /// Whether `test` holds for a node whose derivative will run.
  template <class Test>
  bool runs_any(const Test& test) const {
    return std::ranges::any_of(visits_,
                               [&](const Visit& visit) { return visit.runs && std::invoke(test, *visit.node); });
  }
  /// Whether it holds FP16, and differentiates a gradient or makes one that may be differentiated.
  bool needs_op_scales(bool create_graph) const {
    return holds_fp16_ && (create_graph || runs_any(&Node::is_from_backward));
  }
  /// The `failure` of each create_graph pass that the outputs come from.
  const std::vector<Tensor>& failures() const { return failures_; }

  /// Starts from a seed for each output. Returns each target's gradient, undefined where it is zero by construction.
  /// A leaf's may still be in 16 bits.
  std::vector<Tensor> run(std::vector<Tensor> seeds, PassOptions options);

  /// Frees a graph that `run` retained.
  void free_graph();

 private:
  /// Gradients of an output's slices. To pad each with zeros would take a time that is quadratic in their number.
  struct Parts {
    std::vector<Tensor> gradients;
    std::vector<Range> ranges;
    std::int64_t elements = 0;
  };

  struct Visit {
    std::shared_ptr<Node> node;
    std::vector<std::size_t> targets = {};  ///< Its places among them.
    bool runs = false;                      ///< It leads to a target.
    std::size_t users = 0;                  ///< Edges to it from nodes that have yet to run.
    std::vector<Tensor> cotangents = {};
    std::vector<Parts> parts = {};
  };

  void find_nodes(std::uint64_t oldest);
  void plan();
  Visit* visit_if_needed(const Edge& edge);
  Tensor gradient_of(const Edge& target);
  void add_cotangent(const Edge& edge, Tensor gradient);
  void add_part(const Edge& edge, const Range& range, Tensor gradient);
  void join_parts(Visit& visit);
  void complete(Visit& visit);
  DType gradient_dtype(const Edge& edge) const;
  void lift(std::span<Tensor> seeds);
  Gradients differentiate(const Visit& visit);

  const char* caller_;
  std::vector<Tensor> outputs_;
  std::vector<Edge> targets_;
  std::vector<Visit> visits_;  ///< In the tape's order.
  std::unordered_map<const Node*, std::size_t> index_;
  bool holds_fp16_ = false;
  bool is_second_order_ = false;
  std::vector<Tensor> failures_;
  PassOptions options_;
};

}  // namespace halfstep::detail
