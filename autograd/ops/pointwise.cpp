#include "halfstep/autograd/ops/pointwise.h"

#include <algorithm>
#include <array>

#include "halfstep/autograd/call.h"
#include "halfstep/autograd/ops/copies.h"
#include "halfstep/core/layout.h"

namespace halfstep::detail {
namespace {

Shape result_shape(const Call& call) {
  Shape shape;
  for (const Tensor& input : call.inputs()) {
    if (!input.defined()) continue;
    const std::optional<Shape> wider = broadcast(shape, input.shape());
    if (!wider) {
      fail("{}: shapes {} and {} do not broadcast: from the right, sizes must agree or be 1", call.name(), shape,
           input.shape());
    }
    shape = *wider;
  }
  return shape;
}

/// The layout of the first input that has the result's size, so that channels-last images stay so.
Shape result_strides(const Call& call, const Shape& shape) {
  for (const Tensor& input : call.inputs()) {
    if (input.defined() && input.shape() == shape && !repeats_elements(shape, input.strides())) {
      return dense_strides(input);
    }
  }
  return contiguous_strides(shape);
}

DType compute_dtype(const Call& call, const kernels::formula::Any& formula, std::span<const Operand> operands) {
  if (is_floating(call.dtype())) return call.dtype();
  const auto is_real = [](const Operand& operand) { return operand.is_number() && !operand.is_integer(); };
  const bool takes_integers = std::visit([](auto chosen) { return chosen.takes_integers; }, formula);
  if (!takes_integers || std::ranges::any_of(operands, is_real)) return float32;
  return call.dtype() == boolean && std::ranges::any_of(operands, &Operand::is_number) ? int64 : call.dtype();
}

struct PointwiseDerivative {
  Gradients operator()(const Backward& b) const {
    const Tensor dy = sums_products ? cast(b.dy(), widened(b.dy().dtype())) : b.dy();
    const auto operand = [&](std::size_t i) -> Operand {
      if (numbers[i].is_number() || (kept >> i & 1U) == 0) return numbers[i];
      // What the kernel widened as it read must be as wide here, or a rule such as pow(x, p - 1) would run in 16 bits.
      const Tensor x = b.x(i);
      return is_floating(x.dtype()) ? cast(x, dy.dtype()) : x;
    };
    const Point point{dy, operand(0), operand(1), operand(2), (kept & keep::y) != 0 ? b.y() : Tensor()};
    Gradients gradients(count);
    for (std::size_t i = 0; i < count; ++i) {
      if (b.wants(i) && partials[i].rule != nullptr) gradients[i] = partials[i].rule(point);
    }
    return gradients;
  }

  std::size_t count = 0;
  unsigned kept = keep::nothing;
  /// A broadcast operand's gradient is a sum of products. Like a matmul's, they must not be rounded one by one.
  bool sums_products = false;
  std::array<Partial, 3> partials = {};
  std::array<Operand, 3> numbers = {Tensor(), Tensor(), Tensor()};
};

}  // namespace

Tensor pointwise(Op op, const kernels::formula::Any& formula, std::initializer_list<Operand> operands,
                 std::initializer_list<Partial> partials) {
  std::vector<Tensor> tensors;
  tensors.reserve(operands.size());
  for (const Operand& operand : operands) {
    require(operand.is_number() || operand.tensor().defined(),
            "{}: argument {} is an undefined tensor. Is it a grad() from before backward?", name_of(op),
            tensors.size() + 1);
    tensors.push_back(operand.tensor());
  }
  const Call call(op, std::move(tensors), {.optional_from = 0, .kernel_widens = true});
  const Shape shape = result_shape(call);
  const DType dtype = compute_dtype(call, formula, operands);

  std::array<kernels::View, 3> views;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Operand& operand = operands.begin()[i];
    views[i] = operand.is_number() ? constant_view(operand.number(), shape) : view_of(call[i], shape);
  }
  Tensor y = empty(shape, op == Op::compare ? boolean : dtype, call.device(), result_strides(call, shape));
  map_into(y, formula, dtype, {views.data(), operands.size()});
  if (y.dtype() == boolean || !is_recorded(call.inputs())) return call.unrecorded(y);

  PointwiseDerivative derivative{.count = operands.size()};
  std::ranges::copy(partials, derivative.partials.begin());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!call[i].defined()) derivative.numbers[i] = operands.begin()[i];
    const unsigned kept = call.keep_for(i, derivative.partials[i].kept);
    derivative.kept |= kept;
    derivative.sums_products = derivative.sums_products || (kept != keep::nothing && call[i].numel() < y.numel());
  }
  return call.record(y, derivative.kept, derivative);
}

}  // namespace halfstep::detail
