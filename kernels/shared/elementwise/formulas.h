// The list of all elementwise formulas, from which both back ends make their kernels.
#pragma once

#include <variant>

#include "halfstep/kernels/shared/elementwise/activations.h"

namespace halfstep::kernels::formula {

using Any = std::variant<Copy, Neg, Abs, Sign, Floor, Round, Exp, Expm1, Log, Log1p, Sqrt, Rsqrt, Sin, Cos, Erf, Add,
                         Sub, Mul, Div, Pow, Square, Cube, Maximum, Minimum, Equal, Unequal, Less, AtMost, Where, Relu,
                         Gate, ScaledGate, LeakyGate, Tanh, TanhSlope, TanhBend, Sigmoid, SigmoidSlope, Silu, SiluSlope,
                         Gelu, GeluSlope, TanhGelu, TanhGeluSlope, Softplus>;

// The ops that run them, for autograd/dispatch/op.h.
// clang-format off
#define HALFSTEP_ELEMENTWISE_OPS(X)                                                                             \
  X(add) X(sub) X(mul) X(div) X(neg) X(abs) X(sign) X(maximum) X(minimum) X(where) X(compare) X(pow) X(exp)     \
  X(log) X(sqrt) X(rsqrt) X(relu) X(relu_backward) X(tanh) X(sin) X(cos) X(erf) X(sigmoid) X(gelu)              \
  X(gelu_backward) X(softplus) X(silu) X(silu_backward) X(tanh_backward) X(sigmoid_backward) X(leaky_relu)     \
  X(floor) X(round) X(log1p) X(expm1)
// clang-format on

/// Calls a formula with as many of the three operands as it takes.
template <class Formula, class T>
HALFSTEP_SHARED T apply(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) {
  if constexpr (Formula::arity == 1) {
    return Formula()(a);
  } else if constexpr (Formula::arity == 2) {
    return Formula()(a, b);
  } else {
    return Formula()(a, b, c);
  }
}

/// Calls `visitor(formula, T())` with the concrete formula and the type that `compute` is done in.
template <class Visitor>
void visit(const Any& any, DType compute, const Visitor& visitor) {
  std::visit(
      [&](auto formula) {
        if constexpr (decltype(formula)::takes_integers) {
          if (!is_floating(compute)) return visitor(formula, std::int64_t());
        }
        if (compute == float64) return visitor(formula, double());
        return visitor(formula, float());
      },
      any);
}

}  // namespace halfstep::kernels::formula
