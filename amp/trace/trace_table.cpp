// A trace as text, folded by module.
#include <algorithm>
#include <cctype>
#include <cmath>

#include "halfstep/amp/autocast/dispatch_table.h"
#include "halfstep/amp/trace/trace.h"
#include "halfstep/core/check.h"

namespace halfstep::amp {
namespace {

std::string short_name(DType dtype) {
  if (dtype == bfloat16) return "bf16";
  return is_floating(dtype) ? fmt::format("fp{}", 8 * size_of(dtype)) : to_string(dtype);
}

/// Each once, in order of appearance.
std::string short_names(const std::vector<DType>& dtypes) {
  std::string names;
  for (auto at = dtypes.begin(); at != dtypes.end(); ++at) {
    if (std::find(dtypes.begin(), at, *at) == at) names += (names.empty() ? "" : " ") + short_name(*at);
  }
  return names;
}

using detail::byte_count;

std::string percentage(double share) {
  return share > 0 && share < 1e-3 ? "<0.1%" : fmt::format("{:.1f}%", 100 * share);
}

/// "block.3.layer.1" gives "block.*.layer.1": the first part that is a number becomes a wildcard.
std::string family_of(std::string module) {
  for (std::size_t dot = module.find('.'); dot != std::string::npos; dot = module.find('.', dot + 1)) {
    const std::size_t end = std::min(module.find('.', dot + 1), module.size());
    if (module.find_first_not_of("0123456789", dot + 1) >= end) return module.replace(dot + 1, end - dot - 1, "*");
  }
  return module;
}

/// Calls of one op, with the same dtypes, by one family of modules.
struct Fold {
  void add(const TracedOp& op) {
    if (calls++ > 0 && module != op.module) module = family_of(op.module);
    if (!(op.largest <= largest) && !std::isnan(largest)) largest = op.largest;
    bytes += op.kept_bytes;
    underflow = std::max({underflow, op.gradient.underflow, op.parameter_gradient.underflow});
    overflow = std::max({overflow, op.gradient.overflow, op.parameter_gradient.overflow});
  }

  std::vector<std::string> cells() const {
    // A gradient has the dtype of its tensor, and the others have FP32's range.
    const bool at_risk = first.output == float16;
    return {module.empty() ? "(top level)" : module,
            calls > 1 ? fmt::format("{} x{}", first.op, calls) : first.op,
            to_string(first.rule),
            short_names(first.inputs),
            short_name(first.output),
            fmt::format("{:.3g}", largest),
            short_names(first.kept),
            bytes > 0 ? byte_count(bytes) : "",
            at_risk ? percentage(underflow) : "",
            at_risk ? percentage(overflow) : ""};
  }

  const TracedOp& first;
  std::string module = first.module;
  int calls = 0;
  double largest = 0;
  std::int64_t bytes = 0;
  double underflow = 0;
  double overflow = 0;
};

bool is_worth_a_row(const TracedOp& op) {
  const std::optional<detail::Op> known = detail::find_op(op.op);
  const bool only_moves = known && detail::only_moves(*known);
  return op.kept_bytes > 0 || (is_floating(op.output) && (!only_moves || !op.kept.empty()));
}

}  // namespace

std::vector<std::vector<std::string>> Trace::rows() const {
  std::vector<Fold> folds;
  std::map<std::string, std::size_t> places;
  for (const TracedOp& op : ops) {
    if (!is_worth_a_row(op)) continue;
    const std::string key = fmt::format("{}:{}:{}:{}:{}", family_of(op.module), op.op, to_string(op.rule),
                                        short_names(op.inputs), op.output);
    const auto [place, is_new] = places.emplace(key, folds.size());
    if (is_new) folds.push_back({op});
    folds[place->second].add(op);
  }
  std::vector<std::vector<std::string>> all = {
      {"module", "op", "rule", "reads", "gives", "largest", "keeps", "bytes", "underflow", "overflow"}};
  for (const Fold& fold : folds) all.push_back(fold.cells());
  return all;
}

std::int64_t Trace::kept_bytes() const {
  std::int64_t bytes = 0;
  for (const TracedOp& op : ops) bytes += op.kept_bytes;
  return bytes;
}

std::string Trace::table() const {
  const std::vector<std::vector<std::string>> all = rows();
  std::vector<std::size_t> widths(all[0].size());
  for (const auto& row : all) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : all) {
    for (std::size_t i = 0; i < row.size(); ++i) text += fmt::format("{:{}}", row[i], widths[i] + 2);
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  }
  return text + fmt::format(
                    "Kept for backward: {}; the allocator has {} more in use.\nUnderflow and overflow are the "
                    "shares of an FP16 gradient that loss scale {} would lose, in the row's worst tensor.\nAfter the "
                    "forward pass, the device held {}.\n",
                    byte_count(kept_bytes()), byte_count(allocated_bytes), loss_scale, to_string(memory));
}

}  // namespace halfstep::amp
