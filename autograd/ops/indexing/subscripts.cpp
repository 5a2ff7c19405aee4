// Numbers, slices and markers make a view. The tensors then become positions in one flattened dimension of it.
#include "halfstep/autograd/ops/indexing/subscripts.h"

#include <algorithm>

#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/capture.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

namespace {

/// Those where a mask is true, in row-major order.
Tensor true_positions(const char* op, const Tensor& mask) {
  require(mask.device().is_cpu() || graph_inputs() == nullptr,
          "the size of {}'s result depends on the data. hs::where keeps the shape", op);
  const Tensor flat = flatten(mask);
  const auto count = static_cast<std::int64_t>(sum(flat).item());
  const TensorOptions here{int64, mask.device()};
  // The false ones all go to a place before the first.
  return slice(scatter(zeros({count + 1}, here), 0, cumsum(flat, 0) * flat, arange(flat.numel(), here)), 0, 1);
}

/// From 0, and checked, so that one cannot pass for a position in the next row.
Tensor checked_positions(const char* op, const Tensor& given, std::int64_t size) {
  require(given.dtype() == int64, "{}: a tensor must hold int64 positions or be a boolean mask, got {}", op,
          given.dtype());
  const Tensor from_zero = where((given < 0) & (given >= -size), given + size, given);
  return reshape(select_for(op, arange(size, {.device = given.device()}), 0, flatten(from_zero)), given.shape());
}

std::int64_t dimensions_taken(const Subscript& subscript) {
  if (const auto* t = std::get_if<Tensor>(&subscript)) return t->dtype() == boolean ? t->dim() : 1;
  return std::holds_alternative<Marker>(subscript) ? 0 : 1;
}

/// A view, and the positions that tensors choose in some of its dimensions.
struct Selection {
  Selection(const char* op, const Tensor& x, const std::vector<Subscript>& subscripts) : view(x) {
    std::int64_t untouched = x.dim();
    for (const Subscript& subscript : subscripts) untouched -= dimensions_taken(subscript);
    require(untouched >= 0, "{}: the subscripts take {} dimensions, and shape {} has {}", op, x.dim() - untouched,
            x.shape(), x.dim());
    std::int64_t dim = 0;
    for (const Subscript& subscript : subscripts) {
      if (const auto* at = std::get_if<std::int64_t>(&subscript)) {
        require(-view.size(dim) <= *at && *at < view.size(dim),
                "{}: index {} is outside a dimension of size {}, in shape {}", op, *at, view.size(dim), x.shape());
        view = select(view, dim, *at);
      } else if (const auto* range = std::get_if<Slice>(&subscript)) {
        view = slice(view, dim++, range->start, range->end, range->step);
      } else if (const auto* tensor = std::get_if<Tensor>(&subscript)) {
        add_tensor(op, to(detach(*tensor), x.device()), dim);
      } else if (std::get<Marker>(subscript) == new_axis) {
        view = unsqueeze(view, dim++);
      } else {
        require(untouched >= 0, "{}: only one ellipsis is allowed", op);
        dim += std::exchange(untouched, -1);
      }
    }
  }

  void add_tensor(const char* op, const Tensor& tensor, std::int64_t& dim) {
    const bool is_mask = tensor.dtype() == boolean;
    if (is_mask && tensor.dim() == 0) return add_tensor(op, (view = unsqueeze(view, dim), flatten(tensor)), dim);
    const Shape sizes(view.shape().begin() + dim, view.shape().begin() + dim + dimensions_taken(tensor));
    require(!is_mask || tensor.shape() == sizes, "{}: a mask of shape {} does not match the sizes {} that it is for",
            op, tensor.shape(), sizes);
    const Tensor own = is_mask ? true_positions(op, tensor) : checked_positions(op, tensor, sizes[0]);
    require(!positions.defined() || broadcast(positions.shape(), own.shape()),
            "{}: positions of shapes {} and {} do not broadcast", op, positions.defined() ? positions.shape() : Shape(),
            own.shape());
    positions = positions.defined() ? positions * sizes.numel() + own : own;
    for (std::size_t i = 0; i < sizes.size(); ++i) dims.push_back(dim++);
  }

  /// The positions' dimensions stand where the chosen ones did or, if those are apart, first.
  Tensor values() const {
    if (dims.empty()) return view;
    const auto count = std::ssize(dims);
    const std::int64_t place = dims.back() - dims[0] < count ? dims[0] : 0;
    Shape order;
    for (std::int64_t d = 0; d < view.dim(); ++d) {
      if (std::ranges::count(dims, d) == 0) order.push_back(d);
    }
    Shape shape = order;
    for (std::int64_t& d : shape) d = view.size(d);
    for (std::int64_t i = 0; i < count; ++i) order.insert(place + i, dims[i]);
    for (std::int64_t i = 0; i < positions.dim(); ++i) shape.insert(place + i, positions.size(i));
    return reshape(index_select(flatten(permute(view, order), place, place + count - 1), place, flatten(positions)),
                   shape);
  }

  Tensor view;
  Shape dims;
  Tensor positions;
};

}  // namespace

Tensor index(const Tensor& x, const std::vector<Subscript>& subscripts) {
  return Selection("index", x, subscripts).values();
}

// The subscripts are applied to the elements' own numbers.
Tensor index_put(const Tensor& x, const std::vector<Subscript>& subscripts, const Operand& values,
                 const IndexPutOptions& options) {
  const Tensor* mask = subscripts.size() == 1 ? std::get_if<Tensor>(subscripts.data()) : nullptr;
  if (values.is_number() && !options.accumulate && mask != nullptr && mask->dtype() == boolean &&
      mask->shape() == x.shape()) {
    return masked_fill(x, to(*mask, x.device()), values);
  }
  const Tensor places =
      Selection("index_put", reshape(arange(x.numel(), {.device = x.device()}), x.shape()), subscripts).values();
  const TensorOptions like_x{x.dtype(), x.device()};
  Tensor given = values.is_number() ? masked_fill(zeros({}, like_x), ones({}, {boolean, x.device()}), values)
                                    : cast(values.tensor(), x.dtype());
  while (given.dim() > places.dim() && given.size(0) == 1) given = squeeze(given, 0);
  require(broadcast(given.shape(), places.shape()) == places.shape(),
          "index_put: the subscripts choose shape {}, which values of shape {} do not broadcast to", places.shape(),
          given.shape());
  const auto write = options.accumulate ? scatter_add : scatter;
  return reshape(write(flatten(x), 0, flatten(places), flatten(expand(given, places.shape()))), x.shape());
}

Tensor nonzero(const Tensor& x) {
  const Tensor flat = unsqueeze(true_positions("nonzero", x != 0), 1);
  if (x.dim() == 0) return slice(flat, 1, 0, 0);
  // A quotient is exact in FP64 at these sizes.
  std::vector<Tensor> columns;
  Tensor rest = flat;
  for (const std::int64_t stride : contiguous_strides(x.shape())) {
    columns.push_back(cast(cast(rest, float64) / stride, int64));
    rest = rest - columns.back() * stride;
  }
  return contiguous(cat(columns, 1));
}

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  require(mask.dtype() == boolean, "masked_select: the mask must be boolean, got {}", mask.dtype());
  const std::optional<Shape> shape = broadcast(x.shape(), mask.shape());
  require(shape.has_value(), "masked_select: a mask of shape {} does not broadcast with shape {}", mask.shape(),
          x.shape());
  return index_select(flatten(expand(x, *shape)), 0, true_positions("masked_select", expand(mask, *shape)));
}

}  // namespace halfstep
