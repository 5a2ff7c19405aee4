#include "halfstep/autograd/ops/shapes.h"

#include <algorithm>
#include <utility>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/engine.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

namespace {

/// Strides that show x's elements, in row-major order, as `shape`. There are none if a new dimension would have to
/// cross a gap in memory.
std::optional<Shape> strides_for_view(const Tensor& x, const Shape& shape) {
  Shape strides = contiguous_strides(shape);
  if (x.numel() <= 1) return strides;
  // From the innermost on, each new dimension takes its elements from a run of evenly spaced ones.
  std::size_t old = x.shape().size();
  std::int64_t run = 1;
  std::int64_t stride = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    while (run % shape[d] != 0) {
      --old;
      if (run == 1) stride = x.strides()[old];
      if (x.shape()[old] != 1 && x.strides()[old] != stride * run) return std::nullopt;
      run *= x.shape()[old];
    }
    strides[d] = stride;
    stride *= shape[d];
    run /= shape[d];
  }
  return strides;
}

Tensor take_range(Tensor x, const Range& range) {
  const Call call(Op::slice, {std::move(x)});
  Tensor part = call.record(range.of(call[0]), keep::nothing, pass_through);
  if (part.requires_grad()) part.impl().edge.node->range = range;
  return part;
}

/// The derivative of an op that puts its inputs in these ranges.
Derivative taking(std::vector<Range> ranges) {
  return [ranges = std::move(ranges)](const Backward& b) {
    Gradients parts;
    for (const Range& range : ranges) parts.push_back(take_range(b.dy(), range));
    return parts;
  };
}

/// Whether they cover each position of a dimension exactly once, as those of a split do.
bool tile(std::vector<Range> ranges, const Shape& shape) {
  std::ranges::sort(ranges, {}, &Range::start);
  std::int64_t end = 0;
  for (const Range& range : ranges) {
    if (range.dim != ranges[0].dim || range.step != 1 || range.start != end) return false;
    end += range.length;
  }
  return end == shape[ranges[0].dim];
}

/// The whole, if the parts are views of one already, each in its range. Otherwise it is undefined.
Tensor already_joined(const std::vector<Tensor>& parts, const std::vector<Range>& ranges, const Shape& shape,
                      const Shape& strides, DType dtype) {
  const TensorImpl& first = parts[0].impl();
  Tensor whole({first.storage, dtype, shape, strides, first.offset - ranges[0].start * strides[ranges[0].dim]});
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Tensor place = ranges[i].of(whole);
    const TensorImpl& part = parts[i].impl();
    const bool is_there = part.storage == first.storage && part.dtype == dtype && part.offset == place.impl().offset;
    if (!is_there || place.numel() == 0 || !has_strides(parts[i], place.strides())) return {};
  }
  return whole;
}

}  // namespace

Tensor Range::of(const Tensor& x) const {
  Shape shape = x.shape();
  Shape strides = x.strides();
  shape[dim] = length;
  strides[dim] *= length > 1 ? step : 1;
  return alias(x, shape, strides, length > 0 ? start * x.strides()[dim] : 0);
}

Tensor detail::place_in_ranges(const std::vector<Tensor>& parts, const std::vector<Range>& ranges,
                               const Node::Output& like, DType dtype) {
  const Call call(Op::slice_backward, parts);
  const Shape strides = repeats_elements(like.shape, like.strides)
                            ? contiguous_strides(like.shape)
                            : strides_in_order(like.shape, memory_order(like.shape, like.strides));
  const bool is_tiled = tile(ranges, like.shape);
  if (const Tensor joint = is_tiled ? already_joined(parts, ranges, like.shape, strides, dtype) : Tensor();
      joint.defined()) {
    return call.record(joint, keep::nothing, taking(ranges));
  }
  const Tensor whole = is_tiled ? empty(like.shape, dtype, like.device, strides)
                                : zeros_with_strides(like.shape, dtype, like.device, strides);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    (is_tiled || i == 0 ? copy_into : add_into)(ranges[i].of(whole), parts[i]);
  }
  return call.record(whole, keep::nothing, taking(ranges));
}

Tensor reshape(Tensor x, const Shape& shape) {
  Shape sizes = shape;
  if (auto* open = std::ranges::find(sizes, -1); open != sizes.end()) {
    *open = 1;
    *open = sizes.numel() > 0 ? x.numel() / sizes.numel() : -1;
  }
  require(sizes.numel() == x.numel() && std::ranges::all_of(sizes, [](std::int64_t size) { return size >= 0; }),
          "reshape: shape {} has {} elements, which do not make shape {}", x.shape(), x.numel(), shape);
  if (sizes == x.shape()) return x;
  const std::optional<Shape> strides = strides_for_view(x, sizes);
  if (!strides) {
    const Tensor original = std::move(x);
    x = contiguous(original);
    x.impl().storage->original = original.impl().storage;
  }
  const Call call(Op::reshape, {std::move(x)});
  return call.record(alias(call[0], sizes, strides.value_or(contiguous_strides(sizes))), keep::nothing,
                     [before = call[0].shape()](const Backward& b) -> Gradients { return {reshape(b.dy(), before)}; });
}

Tensor flatten(Tensor x, std::int64_t start_dim, std::int64_t end_dim) {
  if (x.dim() == 0) return reshape(std::move(x), {1});
  const std::size_t first = wrap_dim("flatten", start_dim, x.shape());
  const std::size_t last = wrap_dim("flatten", end_dim, x.shape());
  require(first <= last, "flatten: start_dim {} comes after end_dim {} in shape {}", start_dim, end_dim, x.shape());
  Shape shape = x.shape();
  for (std::size_t d = last; d > first; --d) {
    shape[first] *= shape[d];
    shape.erase(d);
  }
  return reshape(std::move(x), shape);
}

Tensor squeeze(Tensor x, std::int64_t dim) {
  const std::size_t d = wrap_dim("squeeze", dim, x.shape());
  Shape shape = x.shape();
  if (shape[d] == 1) shape.erase(d);
  return reshape(std::move(x), shape);
}

Tensor unsqueeze(Tensor x, std::int64_t dim) {
  require(-x.dim() - 1 <= dim && dim <= x.dim(), "unsqueeze: shape {} has no place {} for a dimension", x.shape(), dim);
  Shape shape = x.shape();
  shape.insert(dim < 0 ? dim + x.dim() + 1 : dim, 1);
  return reshape(std::move(x), shape);
}

Tensor detail::laid_along(const Tensor& vector, std::size_t dim, std::size_t rank) {
  Shape shape = {vector.numel()};
  while (dim + shape.size() < rank) shape.push_back(1);
  return reshape(vector, shape);
}

Tensor permute(Tensor x, const Shape& dims) {
  const Call call(Op::permute, {std::move(x)});
  require(dims.size() == call[0].shape().size(), "permute: {} must name each dimension of shape {} once", dims,
          call[0].shape());
  Shape shape = dims;
  Shape strides = dims;
  Shape inverse = dims;
  std::ranges::fill(inverse, -1);
  for (std::size_t d = 0; d < dims.size(); ++d) {
    const std::size_t from = wrap_dim("permute", dims[d], call[0].shape());
    require(inverse[from] < 0, "permute: {} must name each dimension of shape {} once", dims, call[0].shape());
    shape[d] = call[0].shape()[from];
    strides[d] = call[0].strides()[from];
    inverse[from] = static_cast<std::int64_t>(d);
  }
  return call.record(alias(call[0], shape, strides), keep::nothing,
                     [inverse](const Backward& b) -> Gradients { return {permute(b.dy(), inverse)}; });
}

Tensor transpose(Tensor x, std::int64_t dim0, std::int64_t dim1) {
  Shape dims;
  for (std::int64_t d = 0; d < x.dim(); ++d) dims.push_back(d);
  std::swap(dims[wrap_dim("transpose", dim0, x.shape())], dims[wrap_dim("transpose", dim1, x.shape())]);
  return permute(std::move(x), dims);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  const Call call(Op::expand, {x});
  Shape sizes = shape;
  for (std::size_t back = 1; back <= std::min(shape.size(), x.shape().size()); ++back) {
    if (sizes[shape.size() - back] == -1) sizes[shape.size() - back] = x.shape()[x.shape().size() - back];
  }
  require(broadcast(x.shape(), sizes) == sizes, "expand: shape {} does not stretch to {}; only sizes of 1 can grow",
          x.shape(), shape);
  if (sizes == x.shape()) return x;
  return call.record(alias(x, sizes, broadcast_strides(x.shape(), x.strides(), sizes)), keep::nothing, pass_through);
}

Tensor slice(Tensor x, std::int64_t dim, std::int64_t start, std::int64_t end, std::int64_t step) {
  const std::size_t d = wrap_dim("slice", dim, x.shape());
  require(step > 0, "slice: the step must be above 0, got {}", step);
  const std::int64_t size = x.shape()[d];
  const auto bound = [size](std::int64_t at) { return std::clamp<std::int64_t>(at < 0 ? at + size : at, 0, size); };
  const std::int64_t span = bound(end) - bound(start);
  return take_range(std::move(x), {d, bound(start), span > 0 ? (span - 1) / step + 1 : 0, step});
}

Tensor narrow(Tensor x, std::int64_t dim, std::int64_t start, std::int64_t length) {
  const std::size_t d = wrap_dim("narrow", dim, x.shape());
  const std::int64_t first = start < 0 ? start + x.shape()[d] : start;
  require(first >= 0 && length >= 0 && length <= x.shape()[d] - first,
          "narrow: {} elements from {} do not lie within dimension {} of shape {}", length, start, dim, x.shape());
  return take_range(std::move(x), {d, first, length, 1});
}

Tensor select(Tensor x, std::int64_t dim, std::int64_t index) {
  const std::int64_t size = x.shape()[wrap_dim("select", dim, x.shape())];
  require(-size <= index && index < size, "select: dimension {} of shape {} has no position {}", dim, x.shape(), index);
  return squeeze(narrow(std::move(x), dim, index, 1), dim);
}

Tensor cat(const std::vector<Tensor>& tensors, std::int64_t dim) {
  require(!tensors.empty(), "cat: needs at least one tensor");
  const Call call(Op::cat, tensors, {.kernel_widens = true});
  const std::size_t d = wrap_dim("cat", dim, call[0].shape());
  Shape shape = call[0].shape();
  shape[d] = 0;
  std::vector<Range> ranges;
  for (const Tensor& part : call.inputs()) {
    Shape rest = part.shape();
    if (rest.size() == shape.size()) rest[d] = shape[d];
    require(rest == shape, "cat: shapes must agree outside dimension {}, got {} and {}", dim, call[0].shape(),
            part.shape());
    ranges.push_back({d, shape[d], part.shape()[d], 1});
    shape[d] += part.shape()[d];
  }
  const Shape order = memory_order(call[0].shape(), dense_strides(call[0]));
  const Tensor whole = empty(shape, call.dtype(), call.device(), strides_in_order(shape, order));
  for (std::size_t i = 0; i < ranges.size(); ++i) copy_into(ranges[i].of(whole), call[i]);
  return call.record(whole, keep::nothing, taking(ranges));
}

Tensor stack(const std::vector<Tensor>& tensors, std::int64_t dim) {
  require(!tensors.empty(), "stack: needs at least one tensor");
  std::vector<Tensor> parts;
  for (const Tensor& tensor : tensors) {
    require(tensor.shape() == tensors[0].shape(), "stack: shapes must agree, got {} and {}", tensors[0].shape(),
            tensor.shape());
    parts.push_back(unsqueeze(tensor, dim));
  }
  return cat(parts, dim);
}

}  // namespace halfstep
