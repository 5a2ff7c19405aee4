#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/kernels/shared/elementwise/formulas.h"

// Every op that makes a node on the tape or asks for a precision. Each needs a row in amp/autocast/dispatch_table.h.
// clang-format off
#define HALFSTEP_OPS(X)                                                                                         \
  X(leaf) X(cast) X(to) X(clone) X(reshape) X(permute) X(expand) X(slice) X(slice_backward) X(cat)              \
  X(gather) X(scatter_add) HALFSTEP_ELEMENTWISE_OPS(X) X(lerp) X(dropout) X(cumsum)                             \
  X(sum) X(mean) X(var) X(norm) X(amax) X(amin) X(softmax) X(log_softmax) X(softmax_backward) X(logsumexp)      \
  X(matmul) X(linear) X(attention) X(attention_backward)                                                        \
  X(conv2d) X(conv2d_input) X(conv2d_weight) X(conv_transpose2d)                                                \
  X(max_pool2d) X(max_pool2d_backward) X(avg_pool2d) X(adaptive_avg_pool2d) X(adaptive_max_pool2d)              \
  X(interpolate) X(batch_norm) X(batch_norm_backward) X(layer_norm) X(group_norm)                               \
  X(resample_backward) X(layer_norm_backward) X(group_norm_backward)                                            \
  X(rms_norm) X(rms_norm_for_matmul) X(rms_norm_backward) X(cross_entropy) X(cross_entropy_backward)            \
  X(mse_loss) X(l1_loss) X(kl_div) X(binary_cross_entropy_with_logits) X(unscale)
// clang-format on

namespace halfstep::detail {

/// Users' own ops get the numbers after these.
#define HALFSTEP_ENUMERATOR(name) name,
enum class Op : std::uint16_t { HALFSTEP_OPS(HALFSTEP_ENUMERATOR) };
#undef HALFSTEP_ENUMERATOR

#define HALFSTEP_NAME(name) #name,
inline constexpr std::array built_in_names = {HALFSTEP_OPS(HALFSTEP_NAME)};
#undef HALFSTEP_NAME

constexpr bool is_built_in(Op op) { return static_cast<std::size_t>(op) < built_in_names.size(); }

const char* name_of(Op op);
std::optional<Op> find_op(const std::string& name);
std::vector<std::string> op_names();

/// A name always gets the same op. `rule` is amp's, and is only kept for it here.
Op register_op(const std::string& name, std::uint8_t rule);
std::uint8_t registered_rule(Op op);

}  // namespace halfstep::detail
