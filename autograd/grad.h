#pragma once

#include <optional>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep {

struct BackwardOptions {
  bool retain_graph = false;
};

struct GradOptions {
  /// What each output's gradient is multiplied by. It may be left out for outputs of one element.
  std::vector<Tensor> grad_outputs = {};
  /// Records the pass, so that its results can be differentiated.
  bool create_graph = false;
  /// By default, the same as `create_graph`.
  std::optional<bool> retain_graph = {};
  /// Gives zeros for an input that the outputs do not depend on.
  bool allow_unused = false;
};

// These do not scale, so they refuse a graph that Autocast ran in FP16. Use an optimizer or an amp::GradScaler there.

/// Adds the gradient of `loss` to the `grad()` of every leaf that it depends on.
void backward(const Tensor& loss, const BackwardOptions& options = {});

/// Returns a gradient for each input, and leaves `grad()` alone. That of a 16-bit input is FP32.
std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options = {});
std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs, const GradOptions& options = {});

}  // namespace halfstep
