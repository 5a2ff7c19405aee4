#pragma once

#include <string>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// The tape that leads to `output`, as text for Graphviz's `dot`. Each node shows its op, the dtype and shape of its
/// results, and the memory that it keeps for backward. A block of memory is counted whole, at the first node that keeps
/// it. A module's or an optimizer's weight counts for nothing, and so does what backward will compute again: the cast
/// of a weight, and all that a checkpoint has dropped. A checkpoint's own inputs belong to no node, and are not shown.
std::string draw_tape(const Tensor& output);

}  // namespace halfstep
