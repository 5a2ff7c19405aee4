#include "halfstep/autograd/ops/pointwise.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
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
  const auto has_number = [&](DType kind) {
    return std::ranges::any_of(operands, [&](const Operand& operand) { return operand.kind() == kind; });
  };
  const bool takes_integers = std::visit([](auto chosen) { return chosen.takes_integers; }, formula);
  if (!takes_integers || has_number(float32)) return float32;
  if (call.dtype() != boolean) return call.dtype();
  const bool may_be_negative =
      std::holds_alternative<kernels::formula::Sub>(formula) || std::holds_alternative<kernels::formula::Neg>(formula);
  return has_number(int64) || may_be_negative ? int64 : boolean;
}

/// A kernel takes its constants as doubles, which hold integers only up to 2^53.
bool needs_tensor(const Operand& number, DType dtype) {
  return !is_floating(dtype) && std::abs(number.number()) >= 0x1p53;
}

struct PointwiseDerivative {
  Gradients operator()(const Backward& b) const {
    const Tensor dy = is_wide ? cast(b.dy(), widened(b.dy().dtype())) : b.dy();
    const auto operand = [&](std::size_t i) -> Operand {
      if (numbers[i].is_number() || (kept >> i & 1U) == 0) return numbers[i];
      // What the kernel widened as it read must be as wide here, or a rule such as pow(x, p - 1) would run in 16 bits.
      const Tensor x = b.x(i);
      return is_floating(x.dtype()) ? cast(x, dy.dtype()) : x;
    };
    const Tensor y = (kept & keep::y) != 0 ? b.y() : Tensor();
    const Point point{dy, operand(0), operand(1), operand(2), is_wide && y.defined() ? cast(y, dy.dtype()) : y};
    Gradients gradients(count);
    for (std::size_t i = 0; i < count; ++i) {
      if (b.wants(i) && partials[i].rule != nullptr) gradients[i] = partials[i].rule(point);
    }
    return gradients;
  }

  std::size_t count = 0;
  unsigned kept = keep::nothing;
  bool is_wide = false;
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
  std::array<Tensor, 3> large_integers;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Operand& operand = operands.begin()[i];
    if (!operand.is_number()) {
      views[i] = view_of(call[i], shape);
    } else if (needs_tensor(operand, dtype)) {
      large_integers[i] = tensor(std::vector{operand.integer()}, {}, {.device = call.device()});
      views[i] = view_of(large_integers[i], shape);
    } else {
      views[i] = constant_view(operand.number(), shape);
    }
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
    // A broadcast operand's gradient is a sum of products. Like a matmul's, they must not be rounded one by one.
    if (kept != keep::nothing && (derivative.partials[i].is_wide || call[i].numel() < y.numel())) {
      derivative.is_wide = true;
    }
  }
  return call.record(y, derivative.kept, derivative);
}

}  // namespace halfstep::detail
