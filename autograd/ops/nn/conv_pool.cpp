#include "halfstep/autograd/ops/nn/conv_pool.h"

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/dispatch/weight_cache.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;
using kernels::Axis;
using kernels::Convolution;
using kernels::Pooling;

namespace {

Tensor empty_image(const Shape& shape, DType dtype, Device device) {
  return empty(shape, dtype, device, channels_last_strides(shape));
}

void check_axis(const char* op, const Axis& axis, const Shape& image) {
  require(axis.kernel > 0 && axis.stride > 0 && axis.dilation > 0 && axis.padding >= 0,
          "{}: the kernel, stride and dilation must be above 0 and the padding 0 or more, got {}, {}, {} and {}", op,
          axis.kernel, axis.stride, axis.dilation, axis.padding);
  require(axis.input > 0 && axis.reach() <= axis.input + 2 * axis.padding,
          "{}: a window that spans {} pixels does not fit an input of shape {} with padding {}. Use larger images.", op,
          axis.reach(), image, axis.padding);
}

/// Of a call on an input, a weight and perhaps a bias.
void check_bias(const Call& call, std::int64_t channels) {
  if (!call[2].defined()) return;
  require(call[2].shape() == Shape{channels}, "{}: a weight of shape {} needs a bias of shape ({}), got {}",
          call.name(), call[1].shape(), channels, call[2].shape());
}

/// As (channels, 1, 1), which broadcasts over images.
Tensor bias_of(const Call& call) { return call[2].defined() ? reshape(call[2], {-1, 1, 1}) : Tensor(); }

// Convolution is three primitives, which give y, x's gradient or w's gradient from the other two tensors. They are the
// three partial derivatives of one form, sum(y * conv(x, w)), which is linear in each. So the derivative of any of them
// is made of the other two, with the cotangent in the result's place, and every order runs on the libraries' kernels.

using Result = Convolution::Result;
/// Indexed by role: y, x, w.
using Triple = std::array<Tensor, 3>;

std::size_t place(Result role) { return static_cast<std::size_t>(role); }

Shape shape_of(Result role, const Convolution& p) {
  if (role == Result::y) return {p.batch, p.filters, p.height.output(), p.width.output()};
  if (role == Result::x) return {p.batch, p.channels, p.height.input, p.width.input};
  return {p.filters, p.channels / p.groups, p.height.kernel, p.width.kernel};
}

/// The tensor in role `result`, from the other two. `bias` has one value for each channel of y or of x. A
/// tensor that is in that role already is added to, in place.
Tensor convolve(Convolution problem, Result result, Triple tensors, const Tensor& bias = {}) {
  const std::array roles = {result == Result::y ? Result::x : Result::y, result == Result::w ? Result::x : Result::w};
  constexpr std::array ops = {Op::conv2d, Op::conv2d_input, Op::conv2d_weight};
  for (const Result role : roles) tensors[place(role)] = channels_last(tensors[place(role)]);
  const Call call(ops[place(result)], {tensors[place(roles[0])], tensors[place(roles[1])], bias}, {.optional_from = 2});

  problem.result = result;
  Tensor& out = tensors[place(result)];
  problem.may_round_twice = out.defined();
  problem.accumulate = out.defined() || bias.defined();
  if (!out.defined()) out = empty_image(shape_of(result, problem), problem.dtype, call.device());
  if (bias.defined()) copy_into(out, bias);
  if (problem.batch == 0) {
    fill(out, 0);
  } else {
    const auto& [y, x, w] = tensors;
    call.backend().convolve(problem, x.data(), w.data(), y.data(),
                            result == Result::y ? packed_weight_slot(w) : nullptr);
  }

  return call.record(out, call.keep_for(0, keep::x1) | call.keep_for(1, keep::x0), [problem, roles](const Backward& b) {
    Gradients gradients = {Tensor(), Tensor(), channels_last(b.dy())};
    for (std::size_t i = 0; i < 2; ++i) {
      if (!b.wants(i)) continue;
      Triple known;
      known[place(problem.result)] = gradients[2];
      known[place(roles[1 - i])] = b.x(1 - i);
      // The input of a residual block has a gradient from the shortcut by now.
      const bool may_add = roles[i] == Result::x && !context().recording && observer() == nullptr;
      Tensor total = may_add ? b.take_total(i) : Tensor();
      if (total.defined() && total.is_sole_owner() && has_strides(total, channels_last_strides(total.shape()))) {
        known[place(roles[i])] = std::exchange(total, {});
      }
      gradients[i] = convolve(problem, roles[i], known);
      if (total.defined()) gradients[i] = gradients[i] + total;
    }
    return gradients;
  });
}

/// One pass of max pooling. Once the taps are chosen it is linear, and `select` and `spread` are each other's
/// derivative.
Tensor pool(Pooling job, Pooling::Pass pass, const Tensor& input, const Tensor& taps) {
  const bool spreads = pass == Pooling::Pass::spread;
  const Call call(spreads ? Op::max_pool2d_backward : Op::max_pool2d, {channels_last(input)});
  const Shape x_shape = {job.batch, job.channels, job.height.input, job.width.input};
  const Tensor out = empty_image(spreads ? x_shape : taps.shape(), job.dtype, call.device());
  job.pass = pass;
  job.x = (spreads ? out : call[0]).data();
  job.y = (spreads ? call[0] : out).data();
  job.taps = taps.data();
  if (out.numel() > 0) call.backend().pool(job);
  return call.record(
      out, keep::nothing,
      [job, spreads](const Backward& b) -> Gradients {
        return {pool(job, spreads ? Pooling::Pass::select : Pooling::Pass::spread, b.dy(), b.constant(0))};
      },
      {taps});
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const Conv2dOptions& options) {
  const Call call(Op::conv2d, {x, weight, options.bias}, {.optional_from = 2});
  call.require_one_dtype();
  require(x.dim() == 4 && weight.dim() == 4 && weight.numel() > 0,
          "conv2d: needs an input (N, C, H, W) and a weight (K, C / groups, R, S), got {} and {}", x.shape(),
          weight.shape());
  require(options.groups > 0 && weight.size(0) % options.groups == 0,
          "conv2d: {} groups do not divide the filters of a weight of shape {}", options.groups, weight.shape());
  require(x.size(1) == weight.size(1) * options.groups,
          "conv2d: a weight of shape {} with groups = {} takes {} channels, got an input of shape {}. Images are (N, "
          "C, H, W).",
          weight.shape(), options.groups, weight.size(1) * options.groups, x.shape());
  check_bias(call, weight.size(0));
  const Convolution problem{
      .dtype = call.dtype(),
      .batch = x.size(0),
      .channels = x.size(1),
      .filters = weight.size(0),
      .groups = options.groups,
      .height = {x.size(2), weight.size(2), options.stride.height, options.padding.height, options.dilation.height},
      .width = {x.size(3), weight.size(3), options.stride.width, options.padding.width, options.dilation.width}};
  for (const Axis& axis : {problem.height, problem.width}) check_axis("conv2d", axis, x.shape());
  return convolve(problem, Result::y, {Tensor(), call[0], call[1]}, bias_of(call));
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Conv1dOptions& options) {
  require(x.dim() == 3 && weight.dim() == 3 && x.size(1) == weight.size(1) * options.groups,
          "conv1d: needs an input (N, C, L) and a weight (K, C / groups, S), got {} and {} with groups = {}", x.shape(),
          weight.shape(), options.groups);
  const Conv2dOptions one_row{
      options.bias, {1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups};
  return squeeze(conv2d(unsqueeze(x, 2), unsqueeze(weight, 2), one_row), 2);
}

// Its input plays y in the convolution that would undo its change of size.
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const ConvTranspose2dOptions& options) {
  const Call call(Op::conv_transpose2d, {x, weight, options.bias}, {.optional_from = 2});
  call.require_one_dtype();
  require(x.dim() == 4 && weight.dim() == 4 && weight.numel() > 0 && x.size(1) == weight.size(0),
          "conv_transpose2d: needs an input (N, C, H, W) and a weight (C, K / groups, R, S), got {} and {}", x.shape(),
          weight.shape());
  require(options.groups > 0 && x.size(1) % options.groups == 0,
          "conv_transpose2d: {} groups do not divide {} channels", options.groups, x.size(1));
  check_bias(call, weight.size(1) * options.groups);
  const auto axis_of = [&](std::int64_t dim, std::int64_t Size2d::* side) {
    Axis axis{0, weight.size(dim), options.stride.*side, options.padding.*side, options.dilation.*side};
    const std::int64_t extra = options.output_padding.*side;
    require(extra >= 0 && extra < axis.stride,
            "conv_transpose2d: .output_padding must be from 0 to below the stride, got {} and {}", extra, axis.stride);
    axis.input = (x.size(dim) - 1) * axis.stride + axis.reach() - 2 * axis.padding + extra;
    check_axis("conv_transpose2d", axis, x.shape());
    return axis;
  };
  const Convolution problem{.dtype = call.dtype(),
                            .batch = x.size(0),
                            .channels = weight.size(1) * options.groups,
                            .filters = x.size(1),
                            .groups = options.groups,
                            .height = axis_of(2, &Size2d::height),
                            .width = axis_of(3, &Size2d::width)};
  return convolve(problem, Result::x, {call[0], Tensor(), call[1]}, bias_of(call));
}

void detail::check_pooling(const char* op, const Shape& images, Size2d kernel, Size2d stride, Size2d padding) {
  for (const Axis& axis : {Axis{images[2], kernel.height, stride.height, padding.height},
                           Axis{images[3], kernel.width, stride.width, padding.width}}) {
    check_axis(op, axis, images);
    require(2 * axis.padding <= axis.kernel, "{}: the padding must be at most half of the window, got {} and {}", op,
            axis.padding, axis.kernel);
  }
}

Tensor max_pool2d(const Tensor& x, Size2d kernel, const Pool2dOptions& options) {
  const Call call(Op::max_pool2d, {x});
  call.require_floating();
  require(x.dim() == 4, "max_pool2d: needs an input (N, C, H, W), got {}", x.shape());
  const Size2d stride = options.stride.value_or(kernel);
  check_pooling("max_pool2d", x.shape(), kernel, stride, options.padding);
  const Pooling job{.dtype = call.dtype(),
                    .taps_dtype = kernel.height * kernel.width <= 256 ? uint8 : int64,
                    .batch = x.size(0),
                    .channels = x.size(1),
                    .height = {x.size(2), kernel.height, stride.height, options.padding.height, 1, options.ceil_mode},
                    .width = {x.size(3), kernel.width, stride.width, options.padding.width, 1, options.ceil_mode}};
  const Shape shape = {job.batch, job.channels, job.height.output(), job.width.output()};
  return pool(job, Pooling::Pass::choose, call[0], empty_image(shape, job.taps_dtype, x.device()));
}

}  // namespace halfstep
