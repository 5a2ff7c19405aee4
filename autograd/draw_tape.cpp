#include "halfstep/autograd/draw_tape.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "halfstep/autograd/tape.h"
#include "halfstep/core/check.h"

namespace halfstep {

using namespace detail;

namespace {

/// In the order of the forward pass.
std::vector<const Node*> nodes_up_to(const Node& last) {
  std::vector<const Node*> nodes = {&last};
  std::unordered_set<const Node*> seen = {&last};
  for (std::size_t next = 0; next < nodes.size(); ++next) {
    for (const Edge& edge : nodes[next]->inputs) {
      if (edge.node && seen.insert(edge.node.get()).second) nodes.push_back(edge.node.get());
    }
  }
  std::ranges::sort(nodes, {}, &Node::order);
  return nodes;
}

/// Graphviz reads both backslash escapes and HTML's entities in a label.
std::string escaped_for_dot(std::string_view name) {
  std::string text;
  for (const char c : name) {
    if (c == '"' || c == '\\') text += '\\';
    text += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    if (c == '&') text += "amp;";
  }
  return text;
}

const char* fill_for(DType dtype) { return is_16_bit(dtype) ? "#ffd8a8" : "#cfe3ff"; }

/// Counts each block of memory once.
struct KeptMemory {
  /// A line of a label.
  std::string describe(const Saved& saved) {
    if (saved.dropped) return "\\nrecomputes a tensor";
    if (!saved.data.defined()) return "";
    const Storage& storage = *saved.data.impl().storage;
    if (storage.use() == &MemoryUse::weights) return "\\nkeeps a weight";
    const auto bytes = static_cast<std::int64_t>(storage.bytes());
    const bool is_new = seen.insert(&storage).second;
    if (is_new) total += bytes;
    return fmt::format("\\n{} {} of {}", is_new ? "keeps" : "shares", byte_count(bytes), saved.data.dtype());
  }

  std::unordered_set<const Storage*> seen;
  std::int64_t total = 0;
};

}  // namespace

std::string draw_tape(const Tensor& output) {
  require(output.defined() && output.requires_grad(),
          "draw_tape: this tensor is not on the tape. Does it depend on one that requires a gradient, and was it "
          "computed outside NoGrad?");
  std::string text =
      "digraph tape {\n"
      "  graph [bgcolor=transparent, fontname=Helvetica, fontcolor=\"#768390\", ranksep=0.22]\n"
      "  node [shape=box, style=\"rounded,filled\", fontname=Helvetica, fontsize=11, height=0.3, color=\"#768390\"]\n"
      "  edge [color=\"#768390\", arrowsize=0.6]\n";
  KeptMemory kept;
  std::unordered_map<const Node*, std::size_t> numbers;
  for (const Node* node : nodes_up_to(*output.impl().edge.node)) {
    const std::size_t number = numbers.size();
    numbers[node] = number;
    std::string label = escaped_for_dot(name_of(node->op)) + ":";
    for (const Node::Output& result : node->outputs) label += fmt::format(" {} {}", result.dtype, result.shape);
    for (const Saved& saved : node->saved) label += kept.describe(saved);
    if (node->is_freed()) label += "\\nfreed";
    text += fmt::format("  n{} [label=\"{}\", fillcolor=\"{}\"]\n", number, label, fill_for(node->outputs[0].dtype));
    for (const Edge& edge : node->inputs) {
      if (edge.node) text += fmt::format("  n{} -> n{}\n", numbers.at(edge.node.get()), number);
    }
  }
  return text + fmt::format("  label=\"Kept for backward: {}\"\n}}\n", byte_count(kept.total));
}

}  // namespace halfstep
