#include "halfstep/tests/autograd/op_table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "halfstep/autograd/tape.h"

namespace test {
namespace {

enum class Variant : std::uint8_t { plain, strided, broadcast, empty, not_finite };

constexpr std::array all_variants = {Variant::plain, Variant::strided, Variant::broadcast, Variant::empty,
                                     Variant::not_finite};
constexpr std::array variant_names = {"plain", "strided", "broadcast", "empty", "not finite"};
constexpr std::array floating_dtypes = {hs::float64, hs::float32, hs::float16, hs::bfloat16};

/// Half of the spacing between numbers near 1.
double rounding_error(hs::DType dtype) {
  if (hs::is_16_bit(dtype)) return dtype == hs::float16 ? 0x1p-11 : 0x1p-8;
  return dtype == hs::float32 ? 0x1p-24 : 0x1p-53;
}

bool is_real(const Input& input) { return input.kind == Input::real || input.kind == Input::positive; }

/// FP64 inputs on the CPU. Multiples of 1/32 are exact in every dtype; a `grid` of 0 leaves them as drawn.
Tensors draw_inputs(const OpRow& row, Variant variant, double grid) {
  hs::manual_seed(0);
  Tensors inputs;
  for (const Input& input : row.inputs) {
    hs::Shape shape = input.shape;
    std::ranges::replace(shape, n, variant == Variant::empty ? 0 : 3);
    Values values = hs::rand(shape).to_vector<double>();
    for (double& value : values) {
      if (input.kind == Input::mask || input.kind == Input::position) {
        value = std::floor(value * static_cast<double>(input.kind == Input::mask ? 2 : input.bound));
        continue;
      }
      value = input.kind == Input::positive ? 0.5 + 2 * value : 4 * value - 2;
      if (grid > 0) value = std::round(value / grid) * grid;
    }
    if (variant == Variant::not_finite && is_real(input) && (inputs.empty() || row.is_elementwise)) {
      const std::array specials = {nan, inf, -inf};
      for (std::size_t k = 0; k < 3; ++k) values[values.size() * k / 3 + 1] = specials[(k + inputs.size()) % 3];
    }
    inputs.push_back(hs::tensor(values, shape, {.dtype = hs::float64}));
  }
  return inputs;
}

/// The inputs on a device, in a dtype and in the variant's layout, as leaves.
Tensors place(const OpRow& row, const Tensors& drawn, Variant variant, hs::Device device, hs::DType dtype) {
  Tensors placed;
  for (std::size_t i = 0; i < drawn.size(); ++i) {
    const Input& input = row.inputs[i];
    const hs::DType own = is_real(input) ? dtype : (input.kind == Input::mask ? hs::boolean : hs::int64);
    Tensor x = hs::to(hs::cast(hs::clone(drawn[i]), own), device);
    if (variant == Variant::strided) {  // Turned round, with gaps, and at an odd address.
      const Tensor turned = hs::transpose(x, 0, -1);
      x = hs::transpose(hs::select(hs::contiguous(hs::stack({turned, turned}, -1)), -1, 1), 0, -1);
    } else if (variant == Variant::broadcast) {
      x = hs::expand(hs::narrow(x, 0, 0, 1), x.shape());
    }
    placed.push_back(x.set_requires_grad(hs::is_floating(own)));
  }
  return placed;
}

oracle::Arrays on_host(const Tensors& tensors) {
  oracle::Arrays arrays;
  for (const Tensor& t : tensors) arrays.push_back({{t.shape().begin(), t.shape().end()}, t.to_vector<double>()});
  return arrays;
}

double largest_finite(const Values& values) {
  double top = 1;
  for (const double value : values) top = std::isfinite(value) ? std::max(top, std::abs(value)) : top;
  return top;
}

/// Right but for one rounding to the result's dtype, and the small errors of arithmetic in FP32 or FP64.
void check_forward(const OpRow& row, const Tensors& inputs) {
  const oracle::Array expected = row.definition(on_host(inputs));
  const Tensor y = row.op(inputs);
  CHECK(y.shape() == hs::Shape(expected.shape));
  CHECK(y.device() == inputs[0].device());
  if (!hs::is_floating(y.dtype())) return check_close(y, expected.values, 0);
  CHECK((y.dtype() == inputs[0].dtype() || row.name == "cast"));
  const double arithmetic = 16 * rounding_error(hs::detail::widened(y.dtype())) * largest_finite(expected.values);
  check_close(y, expected.values, arithmetic, rounding_error(y.dtype()));
}

/// Weights that are the same for every dtype and device.
Tensor pattern_like(const Tensor& x) {
  const Tensor eighths = hs::cast(hs::randint(-8, 9, x.shape()), hs::float32) / 8;
  return hs::to(hs::cast(eighths, x.dtype()), x.device());
}

Tensors leaves_among(Tensors tensors) {
  std::erase_if(tensors, [](const Tensor& t) { return !t.requires_grad(); });
  return tensors;
}

/// The first derivatives, then the second, along fixed directions. The cotangent is a leaf too.
std::array<Tensors, 2> derivatives(const Function& op, const Tensors& inputs) {
  hs::manual_seed(1);
  const Tensor y = op(inputs);
  const Tensor cotangent = pattern_like(y).set_requires_grad();
  Tensors leaves = leaves_among(inputs);
  const Tensors first = hs::grad(y, leaves, {.grad_outputs = {cotangent}, .create_graph = true, .allow_unused = true});
  Tensors directions;
  for (const Tensor& gradient : first) directions.push_back(pattern_like(gradient));
  leaves.push_back(cotangent);
  return {first, hs::grad(first, leaves, {.grad_outputs = directions, .allow_unused = true})};
}

/// A derivative may round a few times on its way.
void check_derivatives(const std::array<Tensors, 2>& actual, const std::array<Tensors, 2>& expected, hs::DType dtype) {
  for (std::size_t order = 0; order < 2; ++order) {
    for (std::size_t i = 0; i < expected[order].size(); ++i) {
      INFO("derivative " << order + 1 << " for input " << i);
      const Values values = expected[order][i].to_vector<double>();
      const double error = 4 * rounding_error(dtype) + 64 * rounding_error(hs::detail::widened(dtype));
      check_close(actual[order][i], values, error * largest_finite(values));
    }
  }
}

bool is_differentiable(const OpRow& row) {
  return row.op(place(row, draw_inputs(row, Variant::plain, 0), Variant::plain, {}, hs::float64)).requires_grad();
}

/// Calls `body(row, variant)` under an INFO that names both.
template <class Body>
void for_each_case(std::span<const Variant> variants, const Body& body) {
  for (const OpRow& row : op_table()) {
    for (const Variant variant : variants) {
      INFO(row.name << ", " << variant_names[static_cast<std::size_t>(variant)]);
      body(row, variant);
    }
  }
}

}  // namespace

TEST_CASE("op table: results match the definitions in FP64", "[device][ops]") {
  FOR_EACH_DEVICE();
  for_each_case(all_variants, [&](const OpRow& row, Variant variant) {
    const Tensors drawn = draw_inputs(row, variant, 1.0 / 32);
    for (const hs::DType dtype : floating_dtypes) {
      INFO(dtype);
      check_forward(row, place(row, drawn, variant, device, dtype));
    }
  });
}

TEST_CASE("op table: integer and boolean results are exact", "[device][ops]") {
  FOR_EACH_DEVICE();
  for_each_case(std::span(all_variants).first(4), [&](const OpRow& row, Variant variant) {
    if (!row.takes_integers) return;
    Tensors drawn = draw_inputs(row, variant, 1);
    check_forward(row, place(row, drawn, variant, device, hs::int64));
    for (Tensor& input : drawn) input = hs::abs(input);
    for (const hs::DType dtype : {hs::uint8, hs::boolean}) {
      INFO(dtype);
      const Tensors inputs = place(row, drawn, variant, device, dtype);
      const Tensor y = row.op(inputs);
      Values expected = row.definition(on_host(inputs)).values;
      for (double& value : expected) {
        if (y.dtype() == hs::uint8) value = static_cast<std::uint8_t>(std::llround(value));
        if (y.dtype() == hs::boolean) value = value != 0 ? 1 : 0;
      }
      check_close(y, expected, 0);
    }
  });
}

TEST_CASE("op table: three derivatives match finite differences", "[device][ops]") {
  FOR_EACH_DEVICE();
  for_each_case(std::array{Variant::strided}, [&](const OpRow& row, Variant variant) {
    if (!is_differentiable(row)) return;
    CHECK_NOTHROW(
        hs::gradcheck(row.op, place(row, draw_inputs(row, variant, 0), variant, device, hs::float64), {.order = 3}));
  });
}

TEST_CASE("op table: derivatives in every dtype and layout match FP64's on plain CPU tensors", "[device][ops][N6]") {
  FOR_EACH_DEVICE();
  for_each_case(std::span(all_variants).first(4), [&](const OpRow& row, Variant variant) {
    if (!is_differentiable(row)) return;
    const Tensors drawn = draw_inputs(row, variant, 1.0 / 32);
    Tensors reference = place(row, drawn, variant, {}, hs::float64);
    for (Tensor& input : reference) input = hs::contiguous(hs::detach(input)).set_requires_grad(input.requires_grad());
    const auto expected = derivatives(row.op, reference);
    for (const hs::DType dtype : floating_dtypes) {
      INFO(dtype);
      check_derivatives(derivatives(row.op, place(row, drawn, variant, device, dtype)), expected, dtype);
    }
  });
}

TEST_CASE("op table: a fused op matches its plain twin", "[device][ops]") {
  FOR_EACH_DEVICE();
  for_each_case(std::span(all_variants).first(2), [&](const OpRow& row, Variant variant) {
    if (!row.twin) return;
    for (const hs::DType dtype : floating_dtypes) {
      INFO(dtype);
      const Tensors inputs = place(row, draw_inputs(row, variant, 1.0 / 32), variant, device, dtype);
      check_forward({row.name, row.inputs, row.twin, row.definition}, inputs);
      check_derivatives(derivatives(row.op, inputs), derivatives(row.twin, inputs), dtype);
    }
  });
}

TEST_CASE("op table: every op has a row", "[ops]") {
  struct Spy final : hs::detail::CastHook {
    std::optional<hs::DType> choose(hs::detail::Op op, std::span<const Tensor> /*inputs*/,
                                    hs::DType /*widest*/) const override {
      seen.insert(op);
      return std::nullopt;
    }
    mutable std::set<hs::detail::Op> seen;
  };
  const auto spy = std::make_shared<Spy>();
  const hs::detail::ContextGuard guard({.cast_hook = spy});
  for_each_case(std::array{Variant::plain}, [&](const OpRow& row, Variant variant) {
    const Tensors inputs = place(row, draw_inputs(row, variant, 0), variant, {}, hs::float32);
    if (!row.op(inputs).requires_grad()) return;
    std::vector<const hs::detail::Node*> pending;
    const Tensors first = derivatives(row.op, inputs)[0];
    for (const Tensor& gradient : first) pending.push_back(gradient.impl().edge.node.get());
    while (!pending.empty()) {
      const hs::detail::Node* node = pending.back();
      pending.pop_back();
      if (node == nullptr) continue;
      spy->seen.insert(node->op);
      for (const hs::detail::Edge& edge : node->inputs) pending.push_back(edge.node.get());
    }
  });
  spy->seen.insert(hs::detail::Op::unscale);  // Only a scaler makes it, and the scaler's tests differentiate it.
  for (std::size_t op = 0; op < hs::detail::built_in_names.size(); ++op) {
    INFO(hs::detail::built_in_names[op]);
    CHECK(spy->seen.contains(static_cast<hs::detail::Op>(op)));
  }
}

}  // namespace test
