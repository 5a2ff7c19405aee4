// The precision that Autocast gives each op, on every device.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>

#include "halfstep/amp/policy.h"
#include "halfstep/autograd/op.h"

namespace halfstep::detail {

using amp::Rule;

struct Row {
  Op op;
  Rule rule;
};

inline constexpr Row dispatch_table[] = {
    {Op::leaf, Rule::as_given},
    {Op::cast, Rule::as_given},
    {Op::to, Rule::as_given},
    {Op::clone, Rule::as_given},
    {Op::reshape, Rule::as_given},
    {Op::permute, Rule::as_given},
    {Op::expand, Rule::as_given},
    {Op::slice, Rule::as_given},
    {Op::slice_backward, Rule::as_given},
    {Op::cat, Rule::widest},
    {Op::gather, Rule::as_given},
    {Op::scatter_add, Rule::as_given},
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
    {Op::relu_backward, Rule::as_given},
    {Op::tanh, Rule::as_given},
    {Op::sin, Rule::as_given},
    {Op::cos, Rule::as_given},
    {Op::erf, Rule::as_given},
    {Op::sigmoid, Rule::as_given},
    {Op::gelu, Rule::as_given},
    {Op::gelu_backward, Rule::as_given},
    {Op::softplus, Rule::as_given},
    {Op::silu, Rule::as_given},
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
    {Op::matmul, Rule::low},
    {Op::linear, Rule::low},
    {Op::attention, Rule::low},
    {Op::attention_backward, Rule::low},
    {Op::conv2d, Rule::low},
    {Op::conv2d_input, Rule::low},
    {Op::conv2d_weight, Rule::low},
    {Op::conv_transpose2d, Rule::low},
    {Op::max_pool2d, Rule::as_given},
    {Op::max_pool2d_backward, Rule::as_given},
    {Op::avg_pool2d, Rule::as_given},
    {Op::adaptive_avg_pool2d, Rule::as_given},
    {Op::adaptive_max_pool2d, Rule::as_given},
    {Op::interpolate, Rule::as_given},
    {Op::batch_norm, Rule::as_given},  // Its parameters and statistics stay FP32.
    {Op::batch_norm_backward, Rule::as_given},
    {Op::layer_norm, Rule::fp32},
    {Op::group_norm, Rule::fp32},
    {Op::rms_norm, Rule::fp32},
    {Op::rms_norm_for_matmul, Rule::low},  // It computes in FP32, and rounds as the matmul's cast would.
    {Op::rms_norm_backward, Rule::fp32},
    {Op::cross_entropy, Rule::fp32},
    {Op::cross_entropy_backward, Rule::fp32},
    {Op::mse_loss, Rule::fp32},
    {Op::l1_loss, Rule::fp32},
    {Op::kl_div, Rule::fp32},
    {Op::binary_cross_entropy_with_logits, Rule::fp32},
    {Op::unscale, Rule::fp32},
};

constexpr bool has_every_row_in_order() {
  for (std::size_t i = 0; i < std::size(dispatch_table); ++i) {
    if (dispatch_table[i].op != static_cast<Op>(i)) return false;
  }
  return std::size(dispatch_table) == built_in_names.size();
}
static_assert(has_every_row_in_order(), "each op in autograd/op.h needs a row here, in the same order");

constexpr Rule rule_of(Op op) {
  return is_built_in(op) ? dispatch_table[static_cast<std::size_t>(op)].rule : static_cast<Rule>(registered_rule(op));
}

/// Copies, views and lookups. They compute nothing, so no policy changes their dtype.
constexpr bool only_moves(Op op) { return op <= Op::scatter_add && rule_of(op) == Rule::as_given; }

/// Autocast never sees these.
constexpr bool is_only_in_backward(Op op) {
  constexpr std::array ops = {Op::relu_backward,          Op::gelu_backward,
                              Op::attention_backward,     Op::conv2d_input,
                              Op::conv2d_weight,          Op::max_pool2d_backward,
                              Op::batch_norm_backward,    Op::rms_norm_backward,
                              Op::cross_entropy_backward, Op::unscale};
  return std::ranges::count(ops, op) > 0;
}

/// What stays FP32 at O2.
constexpr bool is_loss(Op op) { return op >= Op::cross_entropy && op < Op::unscale; }

}  // namespace halfstep::detail
