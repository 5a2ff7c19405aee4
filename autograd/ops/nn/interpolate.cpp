#include "halfstep/autograd/ops/nn/interpolate.h"

#include <algorithm>
#include <cmath>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/indexing.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"

namespace halfstep {

using namespace detail;

namespace {

Tensor pad_along(const Tensor& x, std::int64_t dim, std::int64_t before, std::int64_t after,
                 const PadOptions& options) {
  const std::int64_t size = x.size(dim);
  require(std::min({before, after, before + after}) >= -size, "pad: {} and {} crop more than dimension {} of shape {}",
          before, after, dim, x.shape());
  if (options.mode == PadMode::constant) {
    const auto margin = [&](std::int64_t width) {
      Shape shape = x.shape();
      shape[dim] = std::max<std::int64_t>(width, 0);
      return full(shape, options.value, {x.dtype(), x.device()});
    };
    const Tensor whole = cat({margin(before), x, margin(after)}, dim);
    return narrow(whole, dim, std::max<std::int64_t>(-before, 0), size + before + after);
  }
  const bool reflects = options.mode == PadMode::reflect;
  require(size > (reflects ? std::max(before, after) : 0),
          "pad: dimension {} of shape {} is too short to give {} and {} more in this mode", dim, x.shape(), before,
          after);
  const Tensor at = arange(-before, size + after, {.device = x.device()});
  return index_select(x, dim, reflects ? size - 1 - abs(size - 1 - abs(at)) : clamp(at, 0, size - 1));
}

/// The images of a call, in FP32 or wider.
Tensor wide_images(const Call& call) {
  call.require_floating();
  const Tensor& x = call[0];
  require(x.dim() == 4 && x.size(2) > 0 && x.size(3) > 0, "{}: needs an input (N, C, H, W) with pixels, got {}",
          call.name(), x.shape());
  return cast(x, widened(call.dtype()));
}

void require_pixels(const Call& call, Size2d size) {
  require(size.height > 0 && size.width > 0, "{}: the size must be above 0, got {} by {}", call.name(), size.height,
          size.width);
}

/// The source of each of `size` pixels. The rounding in FP32 and the case of doubling are PyTorch's, so that a model
/// that was trained there picks the same pixels.
Tensor nearest_pixels(std::int64_t from, std::int64_t size, std::optional<double> factor, Device device) {
  const double step = factor && size != 2 * from ? 1 / *factor : static_cast<double>(from) / static_cast<double>(size);
  return minimum(cast(arange(size, {float32, device}) * step, int64), from - 1);
}

Tensor interpolate_along(const Tensor& x, std::int64_t dim, std::int64_t size, const InterpolateOptions& options) {
  if (size == x.size(dim)) return clone(x);
  if (options.mode == Interpolation::nearest) {
    return index_select(x, dim, nearest_pixels(x.size(dim), size, options.scale_factor, x.device()));
  }
  const std::int64_t last = x.size(dim) - 1;
  const Tensor i = arange(size, {float64, x.device()});
  const auto scaled = [&](const Tensor& at) {
    return options.scale_factor ? at / *options.scale_factor : at * x.size(dim) / size;
  };
  const Tensor at =
      options.align_corners ? i * last / std::max<std::int64_t>(size - 1, 1) : clamp(scaled(i + 0.5) - 0.5, 0, last);
  const Tensor below = cast(at, int64);
  const Tensor weight = laid_along(cast(at - below, x.dtype()), dim, x.dim());
  return (1 - weight) * index_select(x, dim, below) + weight * index_select(x, dim, minimum(below + 1, last));
}

Tensor pool_along(decltype(&mean) summary, const Tensor& x, std::int64_t dim, std::int64_t size) {
  const std::int64_t pixels = x.size(dim);
  if (pixels % size == 0) {
    Shape windows = x.shape();
    windows[dim] = pixels / size;
    windows.insert(dim, size);
    return summary(reshape(x, windows), dim + 1, {});
  }
  std::vector<Tensor> cells;
  for (std::int64_t i = 0; i < size; ++i) {
    cells.push_back(summary(slice(x, dim, i * pixels / size, kernels::ceil_div((i + 1) * pixels, size)), dim, {}));
  }
  return stack(cells, dim);
}

Tensor adaptive_pool(Op op, decltype(&mean) summary, const Tensor& x, Size2d size) {
  const Call call(op, {x}, {.kernel_widens = true});
  require_pixels(call, size);
  return cast(pool_along(summary, pool_along(summary, wide_images(call), 2, size.height), 3, size.width), call.dtype());
}

}  // namespace

Tensor pad(const Tensor& x, const Shape& amounts, const PadOptions& options) {
  require(amounts.size() % 2 == 0 && amounts.size() <= 2 * x.shape().size(),
          "pad: needs two amounts for each of the last dimensions of shape {}, got {}", x.shape(), amounts);
  Tensor y = x;
  for (std::int64_t i = 0; 2 * i < std::ssize(amounts); ++i) {
    y = pad_along(y, x.dim() - 1 - i, amounts[2 * i], amounts[2 * i + 1], options);
  }
  return y;
}

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  const Call call(Op::interpolate, {x}, {.kernel_widens = true});
  const Tensor wide = wide_images(call);
  require(options.size.has_value() != options.scale_factor.has_value(), "interpolate: give .size or .scale_factor");
  require(!options.align_corners || options.mode == Interpolation::bilinear,
          "interpolate: .align_corners is for the bilinear mode");
  const double factor = options.scale_factor.value_or(1);
  require_positive("interpolate", "scale_factor", factor);
  const auto scaled = [&](std::int64_t dim) {
    return convert<std::int64_t>(factor * static_cast<double>(x.size(dim)));
  };
  const Size2d size = options.size.value_or(Size2d(scaled(2), scaled(3)));
  require_pixels(call, size);
  return cast(interpolate_along(interpolate_along(wide, 2, size.height, options), 3, size.width, options),
              call.dtype());
}

// A window's sum is a convolution of each channel with ones.
Tensor avg_pool2d(const Tensor& x, Size2d kernel, const Pool2dOptions& options) {
  const Call call(Op::avg_pool2d, {x}, {.kernel_widens = true});
  const Tensor wide = wide_images(call);
  const Size2d stride = options.stride.value_or(kernel);
  check_pooling("avg_pool2d", x.shape(), kernel, stride, options.padding);
  const Tensor weight = ones({x.size(1), 1, kernel.height, kernel.width}, {wide.dtype(), x.device()});
  const Tensor sums = conv2d(wide, weight, {.stride = stride, .padding = options.padding, .groups = x.size(1)});
  return cast(sums / (kernel.height * kernel.width), call.dtype());
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2d size) {
  return adaptive_pool(Op::adaptive_avg_pool2d, mean, x, size);
}
Tensor adaptive_max_pool2d(const Tensor& x, Size2d size) {
  return adaptive_pool(Op::adaptive_max_pool2d, amax, x, size);
}

}  // namespace halfstep
