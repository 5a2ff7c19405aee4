#include "halfstep/autograd/ops/matmul.h"

#include <array>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/dispatch/weight_cache.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;

namespace {

Tensor flip(const Tensor& matrices) { return transpose(matrices, -1, -2); }

bool lies_by_columns(const Tensor& t) {
  return !has_strides(t, contiguous_strides(t.shape())) && has_strides(t, strides_in_order(t.shape(), {0, 2, 1}));
}

Tensor dense_matrices(const Tensor& t) { return lies_by_columns(t) ? t : contiguous(t); }

/// Libraries check the strides even of dimensions of size 1, so these are spelled out afresh.
kernels::View matrices_view(const Tensor& t) {
  return {t.data(), t.dtype(), t.shape(),
          strides_in_order(t.shape(), lies_by_columns(t) ? Shape{0, 2, 1} : Shape{0, 1, 2})};
}

/// a (B, M, K) b (B, K, N) + bias (N).
Tensor product(Op op, const Tensor& left, const Tensor& right, const Tensor& bias = {});

/// A gradient is made in the layout of its operand, such as a linear layer's weight, and so is never transposed later.
Tensor product_in_layout(bool by_columns, const Tensor& a, const Tensor& b) {
  return by_columns ? flip(product(Op::matmul, flip(b), flip(a))) : product(Op::matmul, a, b);
}

Tensor product(Op op, const Tensor& left, const Tensor& right, const Tensor& bias) {
  const Call call(op, {dense_matrices(left), dense_matrices(right), bias}, {.optional_from = 2});
  const Tensor& a = call[0];
  const Tensor& b = call[1];
  const Tensor y = empty({a.size(0), a.size(1), b.size(2)}, a.dtype(), a.device());
  if (bias.defined()) copy_into(y, bias);
  if (a.size(2) == 0 && !bias.defined()) fill(y, 0);
  if (a.size(2) > 0 && y.numel() > 0) {
    call.backend().matmul(view_of(y), matrices_view(a), matrices_view(b), bias.defined());
  }

  return call.record(y, call.keep_for(0, keep::x1) | call.keep_for(1, keep::x0),
                     [by_columns = std::array{lies_by_columns(a), lies_by_columns(b)}](const Backward& back) {
                       const Tensor dy = dense_matrices(back.dy());
                       // The dtypes differ only in a Node that has_long_tail.
                       const auto other = [&](std::size_t i) { return cast(back.x(i), dy.dtype()); };
                       Gradients gradients = {Tensor(), Tensor(), dy};
                       if (back.wants(0)) gradients[0] = product_in_layout(by_columns[0], dy, flip(other(1)));
                       if (back.wants(1)) gradients[1] = product_in_layout(by_columns[1], flip(other(0)), dy);
                       return gradients;
                     });
}

Shape leading(const Shape& shape, std::size_t dropped) { return {shape.begin(), shape.end() - dropped}; }

Shape followed_by(Shape shape, std::initializer_list<std::int64_t> sizes) {
  for (const std::int64_t size : sizes) shape.push_back(size);
  return shape;
}

/// x (..., K) times one matrix (K, N): all of x's rows make a single product.
Tensor rows_times_matrix(Op op, const Tensor& x, const Tensor& matrix, const Tensor& bias = {}) {
  const Shape rows = leading(x.shape(), 1);
  const Tensor y = product(op, reshape(x, {1, rows.numel(), x.size(-1)}), unsqueeze(matrix, 0), bias);
  return reshape(y, followed_by(rows, {matrix.size(1)}));
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  const Call call(Op::matmul, {a, b});
  call.require_one_dtype();
  require(a.dim() > 0 && b.dim() > 0, "matmul: needs vectors or matrices, got {} and {}. For a scalar use *.",
          a.shape(), b.shape());
  require(a.size(-1) == b.size(b.dim() == 1 ? 0 : -2), "matmul: inner sizes must agree, got {} and {}", a.shape(),
          b.shape());
  if (b.dim() == 1) return squeeze(rows_times_matrix(Op::matmul, call[0], unsqueeze(call[1], 1)), -1);
  if (b.dim() == 2) return rows_times_matrix(Op::matmul, call[0], call[1]);
  if (a.dim() == 1) return squeeze(matmul(unsqueeze(call[0], 0), call[1]), -2);

  const std::optional<Shape> batch = broadcast(leading(a.shape(), 2), leading(b.shape(), 2));
  if (!batch) fail("matmul: the leading dimensions of {} and {} do not broadcast", a.shape(), b.shape());
  const auto stacked = [&](const Tensor& t) {
    return reshape(expand(t, followed_by(*batch, {t.size(-2), t.size(-1)})), {batch->numel(), t.size(-2), t.size(-1)});
  };
  return reshape(product(Op::matmul, stacked(call[0]), stacked(call[1])),
                 followed_by(*batch, {a.size(-2), b.size(-1)}));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Call call(Op::linear, {x, weight, bias}, {.optional_from = 2});
  call.require_one_dtype();
  require(weight.dim() == 2 && x.dim() > 0 && x.size(-1) == weight.size(1),
          "linear: an input (..., K) needs a weight (N, K), got {} and {}", x.shape(), weight.shape());
  if (bias.defined()) {
    require(bias.shape() == Shape{weight.size(0)}, "linear: a weight of shape {} needs a bias of shape ({}), got {}",
            weight.shape(), weight.size(0), bias.shape());
  }
  return rows_times_matrix(Op::linear, call[0], flip(call[1]), call[2]);
}

std::vector<Tensor> detail::joint_linear(const Tensor& x, const std::vector<Tensor>& weights) {
  std::vector<Tensor> inputs = weights;
  inputs.push_back(x);
  const Call call(Op::linear, inputs, {.kernel_widens = true});
  std::vector<std::int64_t> sizes;
  for (const Tensor& weight : weights) sizes.push_back(weight.size(0));
  const auto parts_of = [sizes](const Tensor& whole, std::int64_t dim) {
    std::vector<Tensor> parts;
    for (std::int64_t start = 0; const std::int64_t size : sizes) {
      parts.push_back(narrow(whole, dim, std::exchange(start, start + size), size));
    }
    return parts;
  };

  const Tensor joint =
      Call(Op::cat, weights).record(cached_join(weights, call.dtype()), keep::nothing, [parts_of](const Backward& b) {
        return parts_of(b.dy(), 0);
      });
  if (joint.requires_grad()) {
    joint.impl().edge.node->needs_scaler = joint.dtype() == float16 && weights[0].dtype() != float16;
  }
  return parts_of(rows_times_matrix(Op::linear, autocast_copy(x, call.dtype()), flip(joint)), -1);
}

}  // namespace halfstep
