// Ops that slide a window over images. Shapes are (N, C, H, W); results lie channels-last in memory.
#pragma once

#include <cstdint>
#include <optional>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// A height and a width, or one number for both.
struct Size2d {
  constexpr Size2d(std::int64_t both) : height(both), width(both) {}
  constexpr Size2d(std::int64_t height, std::int64_t width) : height(height), width(width) {}

  std::int64_t height;
  std::int64_t width;
};

struct Conv2dOptions {
  Tensor bias = {};
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
};

/// weight: (K, C / groups, R, S). In 16 bits it accumulates in FP32 and rounds once.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Conv2dOptions& options = {});

struct Conv1dOptions {
  Tensor bias = {};
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;
  std::int64_t groups = 1;
};

/// x: (N, C, L) and weight: (K, C / groups, S).
Tensor conv1d(const Tensor& x, const Tensor& weight, const Conv1dOptions& options = {});

struct ConvTranspose2dOptions {
  Tensor bias = {};
  Size2d stride = 1;
  Size2d padding = 0;
  /// More pixels at the far edges, fewer than the stride.
  Size2d output_padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
};

/// The gradient of `conv2d` for its input, as an op that enlarges images. weight: (C, K / groups, R, S).
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const ConvTranspose2dOptions& options = {});

struct Pool2dOptions {
  /// By default the window's size.
  std::optional<Size2d> stride = {};
  Size2d padding = 0;
  /// A last window that hangs over the far edge counts too.
  bool ceil_mode = false;
};

/// It passes NaN on. Of equal maxima, the first gets the gradient.
Tensor max_pool2d(const Tensor& x, Size2d kernel, const Pool2dOptions& options = {});

namespace detail {

void check_pooling(const char* op, const Shape& images, Size2d kernel, Size2d stride, Size2d padding);

}  // namespace detail
}  // namespace halfstep
