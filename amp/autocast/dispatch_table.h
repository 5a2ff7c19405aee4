// The precision that Autocast gives each op, on every device.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>

#include "halfstep/amp/autocast/policy.h"
#include "halfstep/autograd/dispatch/op.h"

namespace halfstep::detail {

using amp::Rule;

enum class OpKind : std::uint8_t {
  computes,
  /// A copy, a view or a lookup. No policy changes its dtype.
  moves,
  /// It stays FP32 at O2.
  loss,
  /// Only backward passes run it, so Autocast never sees it.
  backward,
};

struct Row {
  Op op;
  Rule rule;
  OpKind kind = OpKind::computes;
};

inline constexpr Row dispatch_table[] = {
    {Op::leaf, Rule::as_given, OpKind::moves},
    {Op::cast, Rule::as_given, OpKind::moves},
    {Op::to, Rule::as_given, OpKind::moves},
    {Op::clone, Rule::as_given, OpKind::moves},
    {Op::reshape, Rule::as_given, OpKind::moves},
    {Op::permute, Rule::as_given, OpKind::moves},
    {Op::expand, Rule::as_given, OpKind::moves},
    {Op::slice, Rule::as_given, OpKind::moves},
    {Op::slice_backward, Rule::as_given, OpKind::moves},
    {Op::cat, Rule::widest},
    {Op::gather, Rule::as_given, OpKind::moves},
    {Op::scatter_add, Rule::as_given, OpKind::moves},
    {Op::add, Rule::widest},
    {Op::sub, Rule::widest},
    {Op::mul, Rule::widest},
    {Op::div, Rule::widest},
    {Op::neg, Rule::as_given},
    {Op::abs, Rule::as_given},
    {Op::sign, Rule::as_given},
    {Op::maximum, Rule::widest},
    {Op::minimum, Rule::widest},
    {Op::where, Rule::widest},
    {Op::compare, Rule::widest},
    {Op::pow, Rule::fp32},
    {Op::exp, Rule::fp32},
    {Op::log, Rule::fp32},
    {Op::sqrt, Rule::as_given},
    {Op::rsqrt, Rule::fp32},
    {Op::relu, Rule::as_given},
    {Op::relu_backward, Rule::as_given, OpKind::backward},
    {Op::tanh, Rule::as_given},
    {Op::sin, Rule::as_given},
    {Op::cos, Rule::as_given},
    {Op::erf, Rule::as_given},
    {Op::sigmoid, Rule::as_given},
    {Op::gelu, Rule::as_given},
    {Op::gelu_backward, Rule::as_given, OpKind::backward},
    {Op::softplus, Rule::as_given},
    {Op::silu, Rule::as_given},
    {Op::silu_backward, Rule::as_given, OpKind::backward},
    {Op::tanh_backward, Rule::as_given, OpKind::backward},
    {Op::sigmoid_backward, Rule::as_given, OpKind::backward},
    {Op::leaky_relu, Rule::as_given},
    {Op::floor, Rule::as_given},
    {Op::round, Rule::as_given},
    {Op::log1p, Rule::fp32},
    {Op::expm1, Rule::fp32},
    {Op::lerp, Rule::widest},
    {Op::dropout, Rule::as_given},
    {Op::sum, Rule::fp32},
    {Op::mean, Rule::fp32},
    {Op::var, Rule::fp32},
    {Op::norm, Rule::fp32},
    {Op::amax, Rule::as_given},
    {Op::amin, Rule::as_given},
    {Op::softmax, Rule::fp32},
    {Op::log_softmax, Rule::fp32},
    {Op::softmax_backward, Rule::fp32, OpKind::backward},
    {Op::logsumexp, Rule::fp32},
    {Op::cumsum, Rule::fp32},
    {Op::matmul, Rule::low},
    {Op::linear, Rule::low},
    {Op::attention, Rule::low},
    {Op::attention_backward, Rule::low, OpKind::backward},
    {Op::conv2d, Rule::low},
    {Op::conv2d_input, Rule::low, OpKind::backward},
    {Op::conv2d_weight, Rule::low, OpKind::backward},
    {Op::conv_transpose2d, Rule::low},
    {Op::max_pool2d, Rule::as_given},
    {Op::max_pool2d_backward, Rule::as_given, OpKind::backward},
    {Op::avg_pool2d, Rule::as_given},
    {Op::adaptive_avg_pool2d, Rule::as_given},
    {Op::adaptive_max_pool2d, Rule::as_given},
    {Op::interpolate, Rule::as_given},
    {Op::resample_backward, Rule::as_given, OpKind::backward},
    {Op::batch_norm, Rule::as_given},  // Its parameters and statistics stay FP32.
    {Op::batch_norm_backward, Rule::as_given, OpKind::backward},
    {Op::layer_norm, Rule::fp32},
    {Op::layer_norm_backward, Rule::fp32, OpKind::backward},
    {Op::group_norm, Rule::as_given},  // As batch norm.
    {Op::group_norm_backward, Rule::as_given, OpKind::backward},
    {Op::rms_norm, Rule::fp32},
    {Op::rms_norm_for_matmul, Rule::low},  // It computes in FP32, and rounds as the matmul's cast would.
    {Op::rms_norm_backward, Rule::fp32, OpKind::backward},
    {Op::cross_entropy, Rule::fp32, OpKind::loss},
    {Op::cross_entropy_backward, Rule::fp32, OpKind::backward},
    {Op::mse_loss, Rule::fp32, OpKind::loss},
    {Op::l1_loss, Rule::fp32, OpKind::loss},
    {Op::kl_div, Rule::fp32, OpKind::loss},
    {Op::binary_cross_entropy_with_logits, Rule::fp32, OpKind::loss},
    {Op::unscale, Rule::fp32, OpKind::backward},
};

/// The rows by their op's number, whatever their order above.
inline constexpr auto rows_by_op = [] {
  std::array<std::optional<Row>, built_in_names.size()> rows;
  for (const Row& row : dispatch_table) rows[static_cast<std::size_t>(row.op)] = row;
  return rows;
}();
static_assert(std::size(dispatch_table) == rows_by_op.size() &&
                  std::ranges::all_of(rows_by_op, [](const auto& row) { return row.has_value(); }),
              "each op in autograd/dispatch/op.h needs one row here");

constexpr Row row_of(Op op) {
  return is_built_in(op) ? *rows_by_op[static_cast<std::size_t>(op)] : Row{op, static_cast<Rule>(registered_rule(op))};
}

constexpr Rule rule_of(Op op) { return row_of(op).rule; }
constexpr bool only_moves(Op op) { return row_of(op).kind == OpKind::moves; }
constexpr bool is_loss(Op op) { return row_of(op).kind == OpKind::loss; }
constexpr bool is_only_in_backward(Op op) { return row_of(op).kind == OpKind::backward; }

}  // namespace halfstep::detail
