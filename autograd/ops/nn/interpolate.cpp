#include "halfstep/autograd/ops/nn/interpolate.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;
using kernels::Resampling;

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

void require_images(const Call& call) {
  call.require_floating();
  const Tensor& x = call[0];
  require(x.dim() == 4 && x.size(2) > 0 && x.size(3) > 0, "{}: needs an input (N, C, H, W) with pixels, got {}",
          call.name(), x.shape());
}

void require_pixels(const Call& call, Size2d size) {
  require(size.height > 0 && size.width > 0, "{}: the size must be above 0, got {} by {}", call.name(), size.height,
          size.width);
}

/// It returns the tensor that holds them.
Tensor find_taps(const Resampling& axis, bool is_gradient, Device device, kernels::Taps& taps) {
  taps = {nullptr, 2, is_gradient ? axis.inputs : axis.outputs, is_gradient ? axis.outputs : axis.inputs};
  const kernels::FindTaps dry{axis, is_gradient, taps};
  for (std::int64_t i = 0; i < taps.written; ++i) {
    const auto [first, end] = dry.run_of(i);
    taps.width = std::max(taps.width, 2 + end - first);
  }
  Tensor table = empty({taps.written, taps.width}, float64, device);
  taps.rows = data_of<double>(table);
  backend_of(table).run(kernels::FindTaps{axis, is_gradient, taps});
  return table;
}

/// It is linear, and the two directions are each other's derivative.
Tensor resample(Op op, const Tensor& x, const std::array<Resampling, 2>& axes, DType dtype, bool is_gradient = false) {
  const Call call(is_gradient ? Op::resample_backward : op, {channels_last(x)});
  kernels::Resample job{{}, rows_of(call[0]), x.size(0), x.size(1), {}, {}};
  const std::array tables = {find_taps(axes[0], is_gradient, x.device(), job.down),
                             find_taps(axes[1], is_gradient, x.device(), job.across)};
  const Shape shape = {x.size(0), x.size(1), job.down.written, job.across.written};
  const Tensor out = empty(shape, dtype, x.device(), channels_last_strides(shape));
  job.out = rows_of(out);
  if (out.numel() > 0) call.backend().run(job);
  return call.record(out, keep::nothing, [=, x_dtype = x.dtype()](const Backward& b) -> Gradients {
    return {resample(op, b.dy(), axes, b.gradient_dtype(x_dtype), !is_gradient)};
  });
}

Resampling interpolation(std::int64_t inputs, std::int64_t outputs, const InterpolateOptions& options) {
  const auto from = static_cast<double>(inputs);
  const auto to = static_cast<double>(outputs);
  const bool is_nearest = options.mode == Interpolation::nearest;
  if (inputs == outputs) return {Resampling::Kind::nearest, inputs, outputs};
  if (options.align_corners) return {Resampling::Kind::bilinear, inputs, outputs, from - 1, std::max(to - 1, 1.0)};
  // As in PyTorch, the nearest pixels of a doubling do not depend on the factor.
  const bool by_factor = options.scale_factor && !(is_nearest && outputs == 2 * inputs);
  return {is_nearest ? Resampling::Kind::nearest : Resampling::Kind::bilinear,
          inputs,
          outputs,
          by_factor ? 1 : from,
          by_factor ? *options.scale_factor : to,
          0.5};
}

Tensor adaptive_max_along(const Tensor& x, std::int64_t dim, std::int64_t size) {
  const std::int64_t pixels = x.size(dim);
  if (pixels % size == 0) {
    Shape windows = x.shape();
    windows[dim] = pixels / size;
    windows.insert(dim, size);
    return amax(reshape(x, windows), dim + 1);
  }
  std::vector<Tensor> cells;
  for (std::int64_t i = 0; i < size; ++i) {
    const auto [first, end] = Resampling{Resampling::Kind::adaptive, pixels, size}.sources(i);
    cells.push_back(amax(slice(x, dim, first, end), dim));
  }
  return stack(cells, dim);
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
  require_images(call);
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
  return resample(Op::interpolate, x,
                  {interpolation(x.size(2), size.height, options), interpolation(x.size(3), size.width, options)},
                  call.dtype());
}

Tensor avg_pool2d(const Tensor& x, Size2d kernel, const Pool2dOptions& options) {
  const Call call(Op::avg_pool2d, {x}, {.kernel_widens = true});
  require_images(call);
  const Size2d stride = options.stride.value_or(kernel);
  check_pooling("avg_pool2d", x.shape(), kernel, stride, options.padding);
  const auto along = [&](std::int64_t dim, std::int64_t Size2d::* side) {
    const kernels::Axis axis{x.size(dim), kernel.*side, stride.*side, options.padding.*side, 1, options.ceil_mode};
    return Resampling{.kind = Resampling::Kind::window,
                      .inputs = axis.input,
                      .outputs = axis.output(),
                      .window = axis.kernel,
                      .stride = axis.stride,
                      .padding = axis.padding};
  };
  return resample(Op::avg_pool2d, x, {along(2, &Size2d::height), along(3, &Size2d::width)}, call.dtype());
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2d size) {
  const Call call(Op::adaptive_avg_pool2d, {x}, {.kernel_widens = true});
  require_pixels(call, size);
  require_images(call);
  constexpr auto kind = Resampling::Kind::adaptive;
  return resample(Op::adaptive_avg_pool2d, x, {{{kind, x.size(2), size.height}, {kind, x.size(3), size.width}}},
                  call.dtype());
}

Tensor adaptive_max_pool2d(const Tensor& x, Size2d size) {
  const Call call(Op::adaptive_max_pool2d, {x});
  require_pixels(call, size);
  require_images(call);
  return adaptive_max_along(adaptive_max_along(call[0], 2, size.height), 3, size.width);
}

}  // namespace halfstep
