// Ops that give a tensor another size. Images are (N, C, H, W). Those that compute do so in FP32 or wider, and round
// once, and their results lie channels-last in memory.
#pragma once

#include <cstdint>
#include <optional>

#include "halfstep/autograd/ops/nn/conv_pool.h"

namespace halfstep {

enum class PadMode : std::uint8_t { constant, reflect, replicate };

struct PadOptions {
  PadMode mode = PadMode::constant;
  double value = 0;
};

/// `amounts` go before and after the last dimension, then before and after the one before it, and so on. A negative
/// amount crops.
Tensor pad(const Tensor& x, const Shape& amounts, const PadOptions& options = {});

enum class Interpolation : std::uint8_t { nearest, bilinear };

/// Give `size` or `scale_factor`.
struct InterpolateOptions {
  std::optional<Size2d> size = {};
  std::optional<double> scale_factor = {};
  Interpolation mode = Interpolation::nearest;
  /// For bilinear: the centres of the corner pixels stay where they are, and not their outer edges.
  bool align_corners = false;
};

Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

/// The padding is zeros, which count in the mean.
Tensor avg_pool2d(const Tensor& x, Size2d kernel, const Pool2dOptions& options = {});

// Of n pixels, window i of `size` covers floor(i n / size) up to ceil((i + 1) n / size).
Tensor adaptive_avg_pool2d(const Tensor& x, Size2d size);
/// Equal maxima share the gradient.
Tensor adaptive_max_pool2d(const Tensor& x, Size2d size);

}  // namespace halfstep
