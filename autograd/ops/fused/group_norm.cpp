// The formulas of the fused kernels are in kernels/shared/group_norm.h. Higher derivatives come from the twin.
#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/fused/norms.h"
#include "halfstep/autograd/ops/fused/twin.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

namespace {

Tensor new_planes(const Tensor& x, std::int64_t count) {
  return empty({count, x.size(0), x.size(1)}, widened(x.dtype()), x.device());
}

/// Gives y or dx.
Tensor run_group_norm(const Tensor& x, const Tensor& w, const Tensor& statistics, kernels::GroupNorm job) {
  job.compute = w.dtype();
  job.images = x.size(0);
  job.channels = x.size(1);
  job.pixels = x.numel() / (job.images * job.channels);
  const Tensor out = empty(x.shape(), x.dtype(), x.device(), channels_last_strides(x.shape()));
  const Tensor sums = new_planes(x, 2 * job.parts());
  const Tensor table = new_planes(x, 3);
  job.x = rows_of(x);
  job.out = rows_of(out);
  job.w = w.data();
  job.statistics = statistics.data();
  job.sums = sums.data();
  job.table = table.data();
  using Stage = kernels::GroupNorm::Stage;
  for (const Stage stage : {Stage::sums, Stage::solve, Stage::combine}) {
    job.stage = stage;
    backend_of(x).run(job);
  }
  return out;
}

/// (dx, dw, dbias), as one recorded op.
Gradients group_norm_backward(const Backward& b, std::int64_t groups, double eps) {
  const Call call(Op::group_norm_backward, {b.x_as_its_gradient(0), b.x(1), b.x(2), channels_last(b.dy())});
  const Tensor small = new_planes(call[0], 2);
  const Tensor dx =
      run_group_norm(call[0], call[1], b.constant(0), {.groups = groups, .g = rows_of(call[3]), .small = small.data()});
  const Twin twin = [=](const std::vector<Tensor>& in) { return plain_group_norm(in[0], groups, in[1], in[2], eps); };
  return call.record({dx, sum(select(small, 0, 0), 0), sum(select(small, 0, 1), 0)}, keep::inputs,
                     derivative_by_twin(3, twin));
}

}  // namespace

Tensor detail::plain_group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias,
                                double eps) {
  const Tensor rows = flatten(cast(x, widened(x.dtype())), 1);
  const Tensor y = reshape(standardise(reshape(rows, {x.size(0), groups, rows.size(1) / groups}), {2}, eps), x.shape());
  return cast(y * laid_along(weight, 1, x.dim()) + laid_along(bias, 1, x.dim()), x.dtype());
}

Tensor group_norm(const Tensor& x, std::int64_t groups, const LayerNormOptions& options) {
  const Call given(Op::group_norm, {x});
  given.require_floating();
  require_not_negative("group_norm", "eps", options.eps);
  require(x.dim() >= 2 && groups > 0 && x.size(1) % groups == 0,
          "group_norm: needs an input (N, C, ...) whose channels {} groups divide, got {}", groups, x.shape());
  const auto parameter = [&, wide = widened(x.dtype())](const Tensor& t, double otherwise) {
    if (!t.defined()) return full({x.size(1)}, otherwise, {wide, x.device()});
    require(t.shape() == Shape{x.size(1)}, "group_norm: its parameters must have shape ({}), got {}", x.size(1),
            t.shape());
    return contiguous(cast(t, wide));
  };
  const Call call(Op::group_norm, {channels_last(given[0]), parameter(options.weight, 1), parameter(options.bias, 0)});
  if (x.numel() == 0) return plain_group_norm(call[0], groups, call[1], call[2], options.eps);
  const Tensor statistics = new_planes(x, 2);
  const Tensor y =
      run_group_norm(call[0], call[1], statistics, {.groups = groups, .eps = options.eps, .bias = call[2].data()});
  return call.record(y, keep::inputs,
                     [groups, eps = options.eps](const Backward& b) { return group_norm_backward(b, groups, eps); },
                     {statistics});
}

}  // namespace halfstep
