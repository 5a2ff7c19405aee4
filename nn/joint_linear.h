#pragma once

#include <vector>

#include "halfstep/nn/layers.h"

namespace halfstep::detail {

/// Each layer's result for one input. In training under Autocast that is one matmul, unless a layer has a bias, an
/// adapter or a precision of its own. The layers must be among those that the running module has added.
std::vector<Tensor> call_together(const Tensor& x, const std::vector<const nn::Linear*>& layers);

}  // namespace halfstep::detail
