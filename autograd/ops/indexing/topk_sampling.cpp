#include "halfstep/autograd/ops/indexing/topk_sampling.h"

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

namespace {

Tensor first_extreme(const char* op, decltype(&amax) extreme_of, const Tensor& x, std::int64_t dim,
                     const ReduceOptions& options) {
  const std::size_t d = wrap_dim(op, dim, x.shape());
  const std::int64_t size = x.shape()[d];
  require(size > 0, "{}: there is nothing to choose from along dimension {} of shape {}", op, dim, x.shape());
  const Tensor winners = logical_or(x == extreme_of(detach(x), dim, {.keepdim = true}), isnan(x));
  return amin(where(winners, laid_along(arange(size, {.device = x.device()}), d, x.dim()), size), dim, options);
}

Chosen chosen_at(const Tensor& x, std::int64_t dim, const Tensor& indices, bool keepdim) {
  const Tensor values = gather(x, dim, indices);
  return keepdim ? Chosen{values, indices} : Chosen{squeeze(values, dim), squeeze(indices, dim)};
}

/// Room for `count` positions in each row.
Tensor positions_for(const Tensor& rows, std::int64_t count) {
  Shape shape = rows.shape();
  shape[shape.size() - 1] = count;
  return empty(shape, int64, rows.device());
}

}  // namespace

Tensor argmax(const Tensor& x) { return argmax(flatten(detach(x)), 0); }
Tensor argmin(const Tensor& x) { return argmin(flatten(detach(x)), 0); }
Tensor max(const Tensor& x) { return amax(x); }
Tensor min(const Tensor& x) { return amin(x); }

Tensor argmax(const Tensor& x, std::int64_t dim, const ReduceOptions& options) {
  return first_extreme("argmax", amax, x, dim, options);
}

Tensor argmin(const Tensor& x, std::int64_t dim, const ReduceOptions& options) {
  return first_extreme("argmin", amin, x, dim, options);
}

Chosen max(const Tensor& x, std::int64_t dim, const ReduceOptions& options) {
  return chosen_at(x, dim, first_extreme("max", amax, x, dim, {.keepdim = true}), options.keepdim);
}

Chosen min(const Tensor& x, std::int64_t dim, const ReduceOptions& options) {
  return chosen_at(x, dim, first_extreme("min", amin, x, dim, {.keepdim = true}), options.keepdim);
}

Chosen topk(const Tensor& x, std::int64_t k, const TopkOptions& options) {
  const std::int64_t width = x.shape()[wrap_dim("topk", options.dim, x.shape())];
  require(k >= 0 && k <= width, "topk: k must be from 0 to {}, along dimension {} of shape {}, got {}", width,
          options.dim, x.shape(), k);
  const Tensor rows = contiguous(transpose(detach(x), options.dim, -1));
  const Tensor out = positions_for(rows, k);
  if (out.numel() > 0) {
    backend_of(x).run(
        kernels::TopK{data_of<std::int64_t>(out), rows.data(), x.dtype(), out.numel() / k, width, k, options.largest});
  }
  return chosen_at(x, options.dim, transpose(out, options.dim, -1), true);
}

Chosen sort(const Tensor& x, const SortOptions& options) {
  return topk(x, x.shape()[wrap_dim("sort", options.dim, x.shape())], {options.dim, options.descending});
}

Tensor multinomial(const Tensor& weights, std::int64_t count, const MultinomialOptions& options) {
  require(weights.dim() > 0 && weights.size(-1) > 0 && count > 0,
          "multinomial: needs weights (..., C) and a count above 0, got {} and {}", weights.shape(), count);
  const Tensor wide = copy_of(weights, float64, contiguous_strides(weights.shape()));
  Tensor out = positions_for(wide, count);
  if (out.numel() == 0) return out;
  require(all_finite(wide) && amin(wide).item() >= 0, "multinomial: weights must be finite and not negative");
  const double fewest = amin(sum(wide > 0, -1)).item();
  require(fewest >= (options.replacement ? 1 : static_cast<double>(count)),
          "multinomial: a row has {} weights above 0, too few for {} draws {} .replacement", fewest, count,
          options.replacement ? "even with" : "without");
  // Let each position ring after an exponential time whose rate is its weight. The order of ringing is such a draw.
  if (!options.replacement) return topk(where(wide > 0, wide / -log(rand_like(wide)), -1), count).indices;

  const Tensor draws = rand(out.shape(), {float64, out.device()});
  backend_of(out).run(kernels::Sample{data_of<std::int64_t>(out), data_of<double>(wide), data_of<double>(draws),
                                      out.numel() / count, wide.size(-1), count});
  return out;
}

}  // namespace halfstep
