#include "halfstep/autograd/ops/indexing.h"

#include <array>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/shapes.h"

namespace halfstep {

using namespace detail;

namespace {

/// Walks `shape` over a tensor of the index's size, the index, and the indexed tensor with `dim` held still.
kernels::LoopNest loops_over(const Shape& shape, const Tensor& small, const Tensor& index, const Tensor& indexed,
                             std::size_t dim) {
  Shape held = indexed.strides();
  held[dim] = 0;
  return kernels::plan_walk(shape, std::array<const Shape*, 3>{&small.strides(), &index.strides(), &held});
}

void require_positions(const char* op, const Tensor& index) {
  require(index.dtype() != boolean,
          "{}: positions must be int64, got a boolean mask, which a cast would turn into positions 0 and 1. The "
          "positions where a vector is true are hs::topk(mask, hs::sum(mask).item()).indices; hs::where and "
          "hs::masked_fill take the mask itself.",
          op);
  require(index.dtype() == int64, "{}: positions must be int64, got {}. Convert them with hs::cast.", op,
          index.dtype());
}

/// Zeros of `shape`, plus x at the indexed places. It and gather are each other's derivative.
Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Shape& shape) {
  const Call call(Op::scatter_add, {x});
  const Tensor out = zeros_with_strides(shape, widened(x.dtype()), x.device());
  if (x.numel() > 0) {
    Shape lines = x.shape();
    lines[dim] = 1;
    call.backend().run(kernels::ScatterAdd{out.data(), x.data(), data_of<std::int64_t>(index), out.dtype(), x.dtype(),
                                           loops_over(lines, x, index, out, dim), x.shape()[dim], x.strides()[dim],
                                           index.strides()[dim], shape[dim], out.strides()[dim],
                                           call.backend().fault()});
  }
  return call.record(out, keep::nothing,
                     [dim](const Backward& b) -> Gradients { return {gather(b.dy(), dim, b.constant(0))}; }, {index});
}

}  // namespace

Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index) {
  const Call call(Op::gather, {x, detach(index)});
  require_positions("gather", index);
  const std::size_t d = wrap_dim("gather", dim, x.shape());
  bool fits = index.dim() == x.dim();
  for (std::size_t other = 0; fits && other < x.shape().size(); ++other) {
    fits = other == d || index.shape()[other] <= x.shape()[other];
  }
  require(fits, "gather: an index of shape {} does not fit shape {} outside dimension {}", index.shape(), x.shape(),
          dim);

  const Tensor out = empty(index.shape(), x.dtype(), x.device());
  if (out.numel() > 0) {
    call.backend().run(kernels::Gather{out.data(), x.data(), data_of<std::int64_t>(index), x.dtype(),
                                       loops_over(out.shape(), out, index, x, d), x.shape()[d], x.strides()[d],
                                       call.backend().fault()});
  }
  return call.record(out, keep::x1, [d, shape = x.shape()](const Backward& b) -> Gradients {
    return {scatter_add(b.dy(), static_cast<std::int64_t>(d), b.x(1), shape)};
  });
}

Tensor index_select(const Tensor& x, std::int64_t dim, const Tensor& index) {
  require_positions("index_select", index);
  require(index.dim() == 1, "index_select: the index must be a vector, got shape {}", index.shape());
  const std::size_t d = wrap_dim("index_select", dim, x.shape());
  Shape shape = x.shape();
  shape[d] = index.numel();
  return gather(x, dim, expand(laid_along(index, d, shape.size()), shape));
}

Tensor embedding(const Tensor& ids, const Tensor& weight) {
  require_positions("embedding", ids);
  require(weight.dim() == 2, "embedding: the weight must be a matrix, got shape {}", weight.shape());
  Shape shape = ids.shape();
  shape.push_back(weight.size(1));
  return reshape(index_select(weight, 0, flatten(ids)), shape);
}

}  // namespace halfstep
