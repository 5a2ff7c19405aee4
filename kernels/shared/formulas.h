// The arithmetic of every elementwise op, for one element. T is float, double or int64_t; 16-bit operands arrive
// widened to float. Choices are written so that NaN passes through, which fmax and fmin do not allow.
#pragma once

#include <cmath>
#include <variant>

#include "halfstep/core/element.h"

namespace halfstep::kernels::formula {

template <int Arity, bool TakesIntegers>
struct Signature {
  static constexpr int arity = Arity;
  static constexpr bool takes_integers = TakesIntegers;
};

template <int Arity>
using OnNumbers = Signature<Arity, true>;
template <int Arity>
using OnReals = Signature<Arity, false>;

// clang-format off
struct Copy : OnNumbers<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return x; } };
struct Neg : OnNumbers<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return -x; } };
struct Abs : OnNumbers<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return x <= 0 ? 0 - x : x; } };
struct Relu : OnNumbers<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return x <= 0 ? 0 : x; } };
struct Exp : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::exp(x); } };
struct Log : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::log(x); } };
struct Sqrt : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::sqrt(x); } };
struct Rsqrt : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return 1 / std::sqrt(x); } };
struct Tanh : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::tanh(x); } };
struct Sin : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::sin(x); } };
struct Cos : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::cos(x); } };
struct Erf : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::erf(x); } };

struct Add : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a + b; } };
struct Sub : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a - b; } };
struct Mul : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a * b; } };
struct Div : OnReals<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a / b; } };

struct Equal : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a == b; } };
struct Unequal : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a != b; } };
struct Less : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a < b; } };
struct AtMost : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a <= b; } };
// clang-format on

struct Pow : OnNumbers<2> {
  template <class T>
  HALFSTEP_SHARED T operator()(T a, T b) const {
    if constexpr (std::is_floating_point_v<T>) {
      return std::pow(a, b);
    } else {
      // By repeated squaring, in unsigned numbers, which may wrap. 1 / a^n truncates to 0 unless a is 1 or -1.
      if (b < 0 && a != 1 && a != -1) return 0;
      std::uint64_t power = 1;
      auto square = static_cast<std::uint64_t>(a);
      for (auto bits = static_cast<std::uint64_t>(b); bits != 0; bits /= 2, square *= square) {
        if (bits % 2 == 1) power *= square;
      }
      return static_cast<T>(power);
    }
  }
};

struct Sign : OnNumbers<1> {
  template <class T>
  HALFSTEP_SHARED T operator()(T x) const {
    return x > 0 ? 1 : (x < 0 ? -1 : x);
  }
};

/// A formula in two steps, finish(e^exponent(a), a, b), between which the CPU takes the powers of a whole run at once.
template <class Formula, int Arity>
struct ThroughExp : OnReals<Arity> {
  template <class T>
  HALFSTEP_SHARED T operator()(T a, T b = 0) const {
    return Formula::finish(std::exp(Formula::exponent(a)), a, b);
  }
};

struct Sigmoid : ThroughExp<Sigmoid, 1> {
  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return -x;
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T /*x*/, T /*unused*/) {
    return 1 / (1 + power);
  }
};

/// GELU's tanh form, which equals x sigmoid(z) with z = linear x + cubic x^3.
struct Gelu : ThroughExp<Gelu, 1> {
  static constexpr double linear = 1.5957691216057308;  // 2 sqrt(2 / pi)
  static constexpr double cubic = 0.044715 * linear;

  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return -x * (T(linear) + T(cubic) * x * x);
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T x, T /*unused*/) {
    return x / (1 + power);
  }
};

/// dy times Gelu's derivative at x, which with s = sigmoid(z) is s + x s (1 - s) z'.
struct GeluSlope : ThroughExp<GeluSlope, 2> {
  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return Gelu::exponent(x);
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T x, T dy) {
    const T s = 1 / (1 + power);
    return dy * (s + x * s * (1 - s) * (T(Gelu::linear) + T(3 * Gelu::cubic) * x * x));
  }
};

/// log(1 + e^x), in a form that neither overflows nor loses a small result.
struct Softplus : ThroughExp<Softplus, 1> {
  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return x > 0 ? -x : x;
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T x, T /*unused*/) {
    return (x > 0 ? x : 0) + std::log1p(power);
  }
};

struct Maximum : OnNumbers<2> {
  template <class T>
  HALFSTEP_SHARED T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};

struct Minimum : OnNumbers<2> {
  template <class T>
  HALFSTEP_SHARED T operator()(T a, T b) const {
    return a < b || a != a ? a : b;
  }
};

/// ReLU's derivative: dy where the output y was not cut to zero.
struct Gate : OnReals<2> {
  template <class T>
  HALFSTEP_SHARED T operator()(T dy, T y) const {
    return y <= 0 ? 0 : dy;
  }
};

struct ScaledGate : OnReals<3> {
  template <class T>
  HALFSTEP_SHARED T operator()(T dy, T y, T factor) const {
    return y <= 0 ? 0 : dy * factor;
  }
};

struct Where : OnNumbers<3> {
  template <class T>
  HALFSTEP_SHARED T operator()(T condition, T a, T b) const {
    return condition != 0 ? a : b;
  }
};

struct Product : OnReals<3> {
  template <class T>
  HALFSTEP_SHARED T operator()(T a, T b, T c) const {
    return a * b * c;
  }
};

using Any = std::variant<Copy, Neg, Abs, Sign, Relu, Exp, Log, Sqrt, Rsqrt, Tanh, Sin, Cos, Erf, Sigmoid, Gelu,
                         GeluSlope, Softplus, Add, Sub, Mul, Div, Pow, Maximum, Minimum, Equal, Unequal, Less, AtMost,
                         Gate, ScaledGate, Where, Product>;

// The ops that run them, for autograd/dispatch/op.h.
// clang-format off
#define HALFSTEP_ELEMENTWISE_OPS(X)                                                                             \
  X(add) X(sub) X(mul) X(div) X(neg) X(abs) X(sign) X(maximum) X(minimum) X(where) X(compare) X(pow) X(exp)     \
  X(log) X(sqrt) X(rsqrt) X(relu) X(relu_backward) X(tanh) X(sin) X(cos) X(erf) X(sigmoid) X(gelu)              \
  X(gelu_backward) X(softplus)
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
