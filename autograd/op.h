#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// Every op that makes a node on the tape or asks for a precision. Each needs a row in amp/dispatch_table.h.
// clang-format off
#define HALFSTEP_OPS(X)                                                                                         \
  X(leaf) X(cast) X(to) X(clone) X(reshape) X(permute) X(expand) X(slice) X(slice_backward) X(cat)              \
  X(gather) X(scatter_add) X(add) X(sub) X(mul) X(div) X(neg) X(abs) X(sign) X(maximum) X(minimum) X(where)     \
  X(compare) X(pow) X(exp) X(log) X(sqrt) X(rsqrt) X(relu) X(relu_backward) X(tanh) X(erf) X(sigmoid)           \
  X(gelu) X(gelu_backward) X(dropout) X(sum) X(mean) X(var) X(amax) X(amin) X(softmax) X(log_softmax)           \
  X(matmul) X(linear) X(attention) X(attention_backward) X(conv2d) X(conv2d_input) X(conv2d_weight)             \
  X(max_pool2d) X(max_pool2d_backward) X(batch_norm) X(batch_norm_backward) X(layer_norm) X(rms_norm)           \
  X(rms_norm_for_matmul) X(rms_norm_backward) X(cross_entropy) X(cross_entropy_backward) X(mse_loss) X(unscale)
// clang-format on

namespace halfstep::detail {

#define HALFSTEP_ENUMERATOR(name) name,
enum class Op : std::uint8_t { HALFSTEP_OPS(HALFSTEP_ENUMERATOR) };
#undef HALFSTEP_ENUMERATOR

#define HALFSTEP_NAME(name) #name,
inline constexpr std::array op_names = {HALFSTEP_OPS(HALFSTEP_NAME)};
#undef HALFSTEP_NAME

constexpr const char* name_of(Op op) { return op_names[static_cast<std::size_t>(op)]; }

}  // namespace halfstep::detail
