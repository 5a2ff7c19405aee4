#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "halfstep/amp/autocast/policy.h"

namespace halfstep::amp {

/// How a gradient would fare in FP16 at the trace's loss scale. It is measured in FP32, where none of it is lost.
struct GradientRange {
  /// Scaled.
  double largest = 0;
  /// Shares of the elements that are not zero, from 0 to 1: those that would round to zero, and to infinity.
  double underflow = 0;
  double overflow = 0;
};

struct TracedOp {
  /// Empty outside any module, and for the outermost one.
  std::string module;
  std::string op;
  Rule rule = Rule::as_given;
  /// After Autocast's casts.
  std::vector<DType> inputs = {};
  DType output = float32;
  /// The result's largest magnitude. It is NaN if an element is.
  double largest = 0;
  /// What it keeps for backward. Memory that an earlier op keeps too, or that is older than the step, adds no bytes.
  std::vector<DType> kept = {};
  std::int64_t kept_bytes = 0;
  /// Of its result, and of the parameters that it reads.
  GradientRange gradient = {};
  GradientRange parameter_gradient = {};
};

struct Trace {
  /// A row for each module. Numbered modules, such as block.0 and block.1, share one where they agree in their dtypes.
  std::string table() const;
  /// The same as cells, of which the first row is the header.
  std::vector<std::vector<std::string>> rows() const;
  std::int64_t kept_bytes() const;

  std::vector<TracedOp> ops = {};
  double loss_scale = 1;
  /// What the allocator had in use after the forward pass, less what it had before and the loss itself.
  std::int64_t allocated_bytes = 0;
  /// All that the loss's device held after the forward pass.
  MemoryUse memory = {};
  /// For each n, how many elements of the ops' gradients have a scaled magnitude from 2^n to 2^(n + 1).
  std::map<int, std::int64_t> gradient_exponents = {};
};

struct TraceOptions {
  double loss_scale = 1;
};

/// Shows what a step does under the Autocast that is in force. It calls `loss_of` twice, the second time in FP32 for
/// the gradients, and changes no gradient, running statistic or random state.
Trace trace(const std::function<Tensor()>& loss_of, const TraceOptions& options = {});

}  // namespace halfstep::amp
