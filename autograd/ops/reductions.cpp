#include "halfstep/autograd/ops/reductions.h"

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/shapes.h"

namespace halfstep {

using namespace detail;
using kernels::Reducer;

namespace {

struct ReductionPlan {
  ReductionPlan(const char* op, const Shape& shape, const Dims& dims, bool keepdim) : kept(shape) {
    unsigned chosen = dims.list.empty() ? ~0U : 0;
    for (const std::int64_t dim : dims.list) {
      const unsigned bit = 1U << wrap_dim(op, dim, shape);
      require((chosen & bit) == 0, "{}: {} names a dimension of shape {} twice", op, dims.list, shape);
      chosen |= bit;
    }
    for (std::size_t d = 0; d < shape.size(); ++d) {
      const bool is_reduced = (chosen >> d & 1U) != 0;
      if (is_reduced) count *= std::exchange(kept[d], 1);
      if (!is_reduced || keepdim) result.push_back(kept[d]);
    }
  }

  Tensor run(Reducer reducer, const Tensor& x, DType dtype, double divisor = 1) const {
    const Tensor out = empty(kept, dtype, x.device());
    if (out.numel() > 0) backend_of(x).reduce(reducer, view_of(out), view_of(x), divisor);
    return reshape(out, result);
  }

  Shape kept;  ///< With size 1 where it reduces.
  Shape result;
  std::int64_t count = 1;
};

Tensor sum_and_divide(const Call& call, const ReductionPlan& reduction, DType dtype, double divisor) {
  const Tensor& x = call[0];
  return call.record(
      reduction.run(Reducer::sum, x, dtype, divisor), keep::nothing,
      [kept = reduction.kept, shape = x.shape(), x_dtype = x.dtype(), divisor](const Backward& b) -> Gradients {
        // The cast comes first, while the gradient is still small.
        const Tensor share = divisor == 1 ? b.dy() : b.dy() / divisor;
        return {expand(reshape(is_floating(x_dtype) ? cast(share, b.gradient_dtype(x_dtype)) : share, kept), shape)};
      });
}

Tensor extreme(Op op, Reducer reducer, const Tensor& x, const Dims& dims, bool keepdim) {
  const Call call(op, {x});
  const ReductionPlan reduction(call.name(), x.shape(), dims, keepdim);
  require(reduction.count > 0, "{}: there is nothing to choose from along {} of shape {}", call.name(), dims.list,
          x.shape());
  return call.record(reduction.run(reducer, call[0], call.dtype()), keep::x0 | keep::y,
                     [dims, kept = reduction.kept](const Backward& b) -> Gradients {
                       const Tensor winners = b.x(0) == reshape(b.y(), kept);
                       return {winners * (reshape(b.dy(), kept) / sum(winners, dims, {.keepdim = true}))};
                     });
}

Tensor as_floating(const Tensor& x) { return is_floating(x.dtype()) ? x : cast(x, float32); }

/// x^p for x >= 0. Where x is 0 its derivatives are 0; the outer `where` alone would multiply an infinite one by 0.
Tensor flat_at_zero_pow(const Tensor& x, double p) {
  const Tensor is_zero = x == 0;
  return where(is_zero, 0, pow(where(is_zero, 1, x), p));
}

/// From the start of each row or, as its own derivative, from the end.
Tensor running_sum(const Tensor& x, bool from_end, DType dtype) {
  const Call call(Op::cumsum, {contiguous(x)});
  const Tensor out = empty(x.shape(), dtype, x.device());
  if (x.numel() > 0) {
    call.backend().run(kernels::RunningSum{flat_of(out), rows_of(call[0]), x.size(-1), from_end});
  }
  return call.record(out, keep::nothing, [from_end](const Backward& b) -> Gradients {
    return {running_sum(b.dy(), !from_end, b.dy().dtype())};
  });
}

}  // namespace

Tensor sum(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  const Call call(Op::sum, {x}, {.kernel_widens = true});
  const ReductionPlan reduction("sum", x.shape(), dims, options.keepdim);
  return sum_and_divide(call, reduction, is_floating(call.dtype()) ? call.dtype() : int64, 1);
}

Tensor mean(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  const Call call(Op::mean, {as_floating(x)}, {.kernel_widens = true});
  const ReductionPlan reduction("mean", x.shape(), dims, options.keepdim);
  return sum_and_divide(call, reduction, call.dtype(), static_cast<double>(reduction.count));
}

Tensor var(const Tensor& x, const Dims& dims, const VarOptions& options) {
  const Call call(Op::var, {as_floating(x)}, {.kernel_widens = true});
  const auto count = static_cast<double>(ReductionPlan("var", x.shape(), dims, false).count);
  const Tensor wide = cast(call[0], widened(call.dtype()));
  const Tensor centred = wide - mean(wide, dims, {.keepdim = true});
  const Tensor squares = sum(centred * centred, dims, {.keepdim = options.keepdim});
  return cast(squares / std::max(count - options.correction, 0.0), call.dtype());
}

Tensor norm(const Tensor& x, const Dims& dims, const NormOptions& options) {
  const Call call(Op::norm, {as_floating(x)}, {.kernel_widens = true});
  const double p = options.p;
  require(p > 0, "norm: .p must be above 0, got {}", p);
  const Tensor wide = cast(call[0], widened(call.dtype()));
  if (std::isinf(p)) return cast(amax(abs(wide), dims, {options.keepdim}), call.dtype());
  const Tensor powers = p == 2 ? wide * wide : (p == 1 ? abs(wide) : flat_at_zero_pow(abs(wide), p));
  return cast(flat_at_zero_pow(sum(powers, dims, {options.keepdim}), 1 / p), call.dtype());
}

Tensor amax(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  return extreme(Op::amax, Reducer::max, x, dims, options.keepdim);
}

Tensor amin(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  return extreme(Op::amin, Reducer::min, x, dims, options.keepdim);
}

// The shift changes no result, so it is a constant. An infinite one would give NaN.
Tensor logsumexp(const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  const Call call(Op::logsumexp, {as_floating(x)}, {.kernel_widens = true});
  const ReductionPlan reduction("logsumexp", x.shape(), dims, options.keepdim);
  const Tensor wide = cast(call[0], widened(call.dtype()));
  const Tensor largest = (reduction.count > 0 ? amax : sum)(detach(wide), dims, {.keepdim = true});
  const Tensor shift = where(isfinite(largest), largest, 0);
  return cast(reshape(log(sum(exp(wide - shift), dims, {.keepdim = true})) + shift, reduction.result), call.dtype());
}

Tensor cumsum(const Tensor& x, std::int64_t dim) {
  const Call call(Op::cumsum, {x}, {.kernel_widens = true});
  wrap_dim("cumsum", dim, x.shape());
  return transpose(running_sum(transpose(x, dim, -1), false, is_floating(x.dtype()) ? call.dtype() : int64), dim, -1);
}

Tensor any(const Tensor& x, const Dims& dims, const ReduceOptions& options) { return sum(x != 0, dims, options) > 0; }
Tensor all(const Tensor& x, const Dims& dims, const ReduceOptions& options) { return sum(x == 0, dims, options) == 0; }

Tensor detail::sum_to(const Tensor& x, const Shape& shape, DType dtype) {
  if (x.shape() == shape) return cast(x, dtype);
  const Call call(Op::sum, {x});
  const std::size_t added = x.shape().size() - shape.size();
  Shape dims;
  for (std::size_t d = 0; d < x.shape().size(); ++d) {
    if (d < added || shape[d - added] != x.shape()[d]) dims.push_back(static_cast<std::int64_t>(d));
  }
  ReductionPlan reduction("sum", x.shape(), dims, false);
  reduction.result = shape;
  return sum_and_divide(call, reduction, dtype, 1);
}

}  // namespace halfstep
