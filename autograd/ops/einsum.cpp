// Each dimension has a label: its letter or, within "...", a digit that counts from the end.
#include <algorithm>
#include <cctype>
#include <map>

#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/matmul.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/check.h"

namespace halfstep {
namespace {

bool has(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

std::string ellipsis_labels(std::int64_t count) { return std::string("76543210").substr(8 - count); }

struct Term {
  /// Its dimensions in these groups, each flattened into one.
  Tensor grouped(const std::vector<std::string>& groups) const {
    Shape order;
    Shape shape;
    for (const std::string& group : groups) {
      shape.push_back(1);
      for (const char label : group) {
        order.push_back(static_cast<std::int64_t>(labels.find(label)));
        shape[shape.size() - 1] *= tensor.size(order.back());
      }
    }
    return reshape(permute(tensor, order), shape);
  }

  /// A label that comes twice takes the diagonal, which is every (size + 1)th element of the two.
  void take_diagonals() {
    for (std::size_t a = 0; a < labels.size(); ++a) {
      const std::size_t b = labels.find(labels[a], a + 1);
      if (b == std::string::npos) continue;
      const auto first = static_cast<std::int64_t>(a);
      const Tensor pair = flatten(transpose(tensor, first + 1, static_cast<std::int64_t>(b)), first, first + 1);
      tensor = slice(pair, first, 0, INT64_MAX, tensor.size(first) + 1);
      std::swap(labels[a + 1], labels[b]);
      labels.erase(a--, 1);
    }
  }

  void sum_all_but(const std::string& needed) {
    Shape dims;
    for (std::size_t d = 0; d < labels.size(); ++d) {
      if (!has(needed, labels[d])) dims.push_back(static_cast<std::int64_t>(d));
    }
    if (!dims.empty()) tensor = sum(tensor, dims);
    std::erase_if(labels, [&](char label) { return !has(needed, label); });
  }

  Tensor tensor;
  std::string labels;
};

Term contract(Term a, Term b, const std::string& needed, const std::map<char, std::int64_t>& sizes) {
  a.sum_all_but(needed + b.labels);
  b.sum_all_but(needed + a.labels);
  std::string batch;
  std::string rows;
  std::string inner;
  std::string columns;
  for (const char label : a.labels) (!has(b.labels, label) ? rows : (has(needed, label) ? batch : inner)) += label;
  std::ranges::copy_if(b.labels, std::back_inserter(columns), [&](char label) { return !has(a.labels, label); });
  const Tensor left = a.grouped({batch, rows, inner});
  const Tensor right = b.grouped({batch, inner, columns});
  Shape shape;
  for (const char label : batch + rows + columns) shape.push_back(sizes.at(label));
  return {reshape(inner.empty() ? left * right : matmul(left, right), shape), batch + rows + columns};
}

class Equation {
 public:
  Equation(const std::string& given, const std::vector<Tensor>& operands) : given_(given) {
    std::string text = given;
    std::erase(text, ' ');
    const std::size_t arrow = text.find("->");
    const std::string inputs = text.substr(0, arrow) + ',';
    require(std::ranges::count(inputs, ',') == std::ssize(operands), "einsum: '{}' has {} operands, got {} tensors",
            given, std::ranges::count(inputs, ','), operands.size());
    std::size_t at = 0;
    for (const Tensor& operand : operands) {
      const std::size_t end = inputs.find(',', at);
      add_term(inputs.substr(at, end - at), operand);
      at = end + 1;
    }
    if (arrow != std::string::npos) {
      output = labels_of(text.substr(arrow + 2), widest_ellipsis_);
    } else {
      output = ellipsis_labels(widest_ellipsis_);
      for (const auto& [label, size] : sizes) output.append(std::ranges::count(inputs, label) == 1 ? 1 : 0, label);
    }
    for (const char label : output) {
      require(sizes.contains(label) && std::ranges::count(output, label) == 1,
              "einsum: in '{}', the result's label '{}' must come once, and be an operand's", given, label);
    }
  }

  std::vector<Term> terms;
  std::string output;
  std::map<char, std::int64_t> sizes;

 private:
  std::string labels_of(std::string term, std::int64_t in_ellipsis) const {
    const std::size_t dots = term.find("...");
    if (dots != std::string::npos) term.erase(dots, 3);
    for (const unsigned char c : term) {
      require(c < 128 && std::isalpha(c) != 0,
              "einsum: '{}' may hold only letters, commas, one '->', and one '...' in each term", given_);
    }
    return dots == std::string::npos ? term : term.insert(dots, ellipsis_labels(in_ellipsis));
  }

  void add_term(const std::string& text, const Tensor& operand) {
    const std::int64_t unnamed = std::max<std::int64_t>(operand.dim() - std::ssize(labels_of(text, 0)), 0);
    const std::string labels = labels_of(text, unnamed);
    require(std::ssize(labels) == operand.dim(), "einsum: in '{}', '{}' does not fit a tensor of shape {}", given_,
            text, operand.shape());
    widest_ellipsis_ = std::max(widest_ellipsis_, unnamed);
    for (std::int64_t d = 0; d < operand.dim(); ++d) {
      std::int64_t& size = sizes.emplace(labels[d], 1).first->second;
      const bool agrees = size == operand.size(d) || size == 1 || operand.size(d) == 1;
      require(agrees && operand.size(d) == operand.size(static_cast<std::int64_t>(labels.find(labels[d]))),
              "einsum: in '{}', '{}' has the sizes {} and {}", given_,
              std::isdigit(labels[d]) != 0 ? "..." : labels.substr(d, 1), size, operand.size(d));
      if (size == 1) size = operand.size(d);
    }
    terms.push_back({operand, labels});
  }

  const std::string& given_;
  std::int64_t widest_ellipsis_ = 0;
};

}  // namespace

Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands) {
  Equation parsed(equation, operands);
  for (Term& term : parsed.terms) {
    term.take_diagonals();
    Shape shape;
    for (const char label : term.labels) shape.push_back(parsed.sizes[label]);
    term.tensor = expand(term.tensor, shape);
  }
  Term result = parsed.terms[0];
  for (std::size_t i = 1; i < operands.size(); ++i) {
    std::string needed = parsed.output;
    for (std::size_t later = i + 1; later < operands.size(); ++later) needed += parsed.terms[later].labels;
    result = contract(result, parsed.terms[i], needed, parsed.sizes);
  }
  result.sum_all_but(parsed.output);
  std::vector<std::string> groups;
  for (const char label : parsed.output) groups.emplace_back(1, label);
  return result.grouped(groups);
}

}  // namespace halfstep
