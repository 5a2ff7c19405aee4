#include "halfstep/autograd/ops/indexing/gather.h"

#include <algorithm>
#include <array>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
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
          "{}: positions must be int64, got a boolean mask, which a cast would turn into positions 0 and 1. "
          "hs::nonzero gives its positions, and hs::index, hs::where and hs::masked_fill take the mask itself.",
          op);
  require(index.dtype() == int64, "{}: positions must be int64, got {}. Convert them with hs::cast.", op,
          index.dtype());
}

void require_fit(const char* op, const Tensor& x, std::size_t dim, const Tensor& index) {
  require_positions(op, index);
  bool fits = index.dim() == x.dim();
  for (std::size_t other = 0; fits && other < x.shape().size(); ++other) {
    fits = other == dim || index.shape()[other] <= x.shape()[other];
  }
  require(fits, "{}: an index of shape {} does not fit shape {} outside dimension {}", op, index.shape(), x.shape(),
          dim);
}

/// A kernel that finds a position out of range does not know which op it serves.
void run_for(const char* op, const Tensor& on, const kernels::PerItemKernel& job) {
  try {
    backend_of(on).run(job);
  } catch (const kernels::BadIndex& error) {
    fail("{}: {}", op, error.cause());
  }
}

kernels::ScatterAdd scattering(const Tensor& out, const Tensor& x, std::int64_t dim, const Tensor& index) {
  Shape lines = x.shape();
  lines[dim] = 1;
  return {out.data(),       x.data(),           data_of<std::int64_t>(index),
          out.dtype(),      x.dtype(),          loops_over(lines, x, index, out, dim),
          x.shape()[dim],   x.strides()[dim],   index.strides()[dim],
          out.shape()[dim], out.strides()[dim], backend_of(x).fault()};
}

/// Zeros of `shape`, plus x at the indexed places. It and gather are each other's derivative.
Tensor spread(const char* op, const Tensor& x, std::int64_t dim, const Tensor& index, const Shape& shape) {
  const Call call(Op::scatter_add, {x});
  const Tensor out = zeros_with_strides(shape, is_floating(x.dtype()) ? widened(x.dtype()) : int64, x.device());
  if (x.numel() > 0) run_for(op, x, scattering(out, x, dim, index));
  return call.record(out, keep::nothing,
                     [dim](const Backward& b) -> Gradients { return {gather(b.dy(), dim, b.constant(0))}; }, {index});
}

Tensor gather_for(const char* op, const Tensor& x, std::int64_t dim, const Tensor& index) {
  const Call call(Op::gather, {x, detach(index)});
  const std::size_t d = wrap_dim(op, dim, x.shape());
  require_fit(op, x, d, index);
  const Tensor out = empty(index.shape(), x.dtype(), x.device());
  if (out.numel() > 0) {
    run_for(op, x,
            kernels::Gather{out.data(), x.data(), data_of<std::int64_t>(index), x.dtype(),
                            loops_over(out.shape(), out, index, x, d), x.shape()[d], x.strides()[d],
                            call.backend().fault()});
  }
  return call.record(out, keep::x1, [d, shape = x.shape()](const Backward& b) -> Gradients {
    return {spread("gather", b.dy(), static_cast<std::int64_t>(d), b.x(1), shape)};
  });
}

/// A vector of positions, for every line of `shape` along `dim`.
Tensor for_all_lines(const char* op, const Tensor& index, std::int64_t dim, Shape shape) {
  require_positions(op, index);
  require(index.dim() == 1, "{}: the index must be a vector, got shape {}", op, index.shape());
  const std::size_t d = wrap_dim(op, dim, shape);
  shape[d] = index.numel();
  return expand(laid_along(index, d, shape.size()), shape);
}

/// The part of `source` that the index covers.
Tensor scattered_part(const char* op, const Tensor& x, std::int64_t dim, const Tensor& index, Tensor source) {
  require_fit(op, x, dim, index);
  require(index.device() == x.device() && source.device() == x.device(),
          "{}: its tensors must be on one device, got {}, {} and {}", op, x.device(), index.device(), source.device());
  require(source.dim() == index.dim() && std::ranges::equal(source.shape(), index.shape(), std::greater_equal()),
          "{}: an index of shape {} needs a source that is no smaller, got {}", op, index.shape(), source.shape());
  for (std::int64_t d = 0; d < index.dim(); ++d) {
    if (source.size(d) > index.size(d)) source = narrow(source, d, 0, index.size(d));
  }
  return source;
}

Tensor scatter_add_for(const char* op, const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source) {
  const auto d = static_cast<std::int64_t>(wrap_dim(op, dim, x.shape()));
  return cast(x + spread(op, scattered_part(op, x, d, index, source), d, index, x.shape()),
              promote(x.dtype(), source.dtype()));
}

}  // namespace

Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index) { return gather_for("gather", x, dim, index); }

Tensor detail::select_for(const char* op, const Tensor& x, std::int64_t dim, const Tensor& index) {
  return gather_for(op, x, dim, for_all_lines(op, index, dim, x.shape()));
}

Tensor index_select(const Tensor& x, std::int64_t dim, const Tensor& index) {
  return select_for("index_select", x, dim, index);
}

Tensor embedding(const Tensor& ids, const Tensor& weight) {
  require(weight.dim() == 2, "embedding: the weight must be a matrix, got shape {}", weight.shape());
  Shape shape = ids.shape();
  shape.push_back(weight.size(1));
  return reshape(select_for("embedding", weight, 0, flatten(ids)), shape);
}

// Each place learns which element is the last to choose it, and gathers that. So the gradient goes to that one alone.
Tensor scatter(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source) {
  const auto d = static_cast<std::int64_t>(wrap_dim("scatter", dim, x.shape()));
  const Tensor part = scattered_part("scatter", x, d, index, source);
  const Tensor marks = zeros_with_strides(x.shape(), int64, x.device());
  if (index.numel() > 0) run_for("scatter", x, kernels::MarkLast{scattering(marks, index, d, index)});
  Tensor whole = part;
  for (std::int64_t other = 0; other < x.dim(); ++other) {
    // A place that nothing chose reads a zero that stands before the first element.
    Shape margin = whole.shape();
    margin[other] = other == d ? 1 : x.size(other) - part.size(other);
    const Tensor nothing = zeros_with_strides(margin, part.dtype(), x.device());
    if (other == d || margin[other] > 0) whole = other == d ? cat({nothing, whole}, d) : cat({whole, nothing}, other);
  }
  return where(marks > 0, gather(whole, d, marks), x);
}

Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source) {
  return scatter_add_for("scatter_add", x, dim, index, source);
}

Tensor index_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source) {
  const Tensor positions = for_all_lines("index_add", index, dim, x.shape());
  require(source.shape() == positions.shape(),
          "index_add: {} positions of dimension {} of shape {} need a source of shape {}, got {}", index.numel(), dim,
          x.shape(), positions.shape(), source.shape());
  return scatter_add_for("index_add", x, dim, positions, source);
}

Tensor one_hot(const Tensor& labels, std::int64_t classes) {
  require(classes > 0, "one_hot: needs the number of classes, got {}", classes);
  const Tensor numbers = arange(classes, {.device = labels.device()});
  const Tensor checked = reshape(select_for("one_hot", numbers, 0, flatten(labels)), labels.shape());
  return cast(unsqueeze(checked, -1) == numbers, int64);
}

}  // namespace halfstep
