#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "halfstep/autograd/tape.h"

namespace halfstep::detail {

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
  bool needs_scaler() const { return needs_scaler_; }
  /// The `trouble` of each create_graph pass that the outputs come from.
  const std::vector<Tensor>& troubles() const { return troubles_; }

  /// Is told each target's gradient as soon as nothing more will be added to it.
  using OnComplete = std::function<void(const Node& target, const Tensor& gradient)>;

  /// Starts from a seed for each output. Returns each target's gradient, undefined where it is zero by construction.
  /// A leaf's may still be in 16 bits.
  std::vector<Tensor> run(std::vector<Tensor> seeds, bool create_graph, bool retain_graph,
                          const OnComplete& on_complete = {});

  /// Frees a graph that `run` retained.
  void free_graph();

 private:
  struct Visit {
    std::shared_ptr<Node> node;
    bool is_target = false;
    bool runs = false;      ///< It leads to a target.
    std::size_t users = 0;  ///< Edges to it from nodes that have yet to run.
    std::vector<Tensor> cotangents = {};
  };

  void find_nodes(std::uint64_t oldest);
  void plan();
  Visit* visit_if_needed(const Edge& edge);
  Tensor gradient_of(const Edge& target);
  void add_cotangent(const Edge& edge, Tensor gradient);

  const char* caller_;
  std::vector<Tensor> outputs_;
  std::vector<Edge> targets_;
  std::vector<Visit> visits_;  ///< In the tape's order.
  std::unordered_map<const Node*, std::size_t> index_;
  bool holds_fp16_ = false;
  bool needs_scaler_ = false;
  std::vector<Tensor> troubles_;
};

}  // namespace halfstep::detail
