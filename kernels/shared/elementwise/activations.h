// Activations and their derivatives, for one element.
#pragma once

#include "halfstep/kernels/shared/elementwise/arithmetic.h"

namespace halfstep::kernels::formula {

/// 1 / sqrt(2 pi)
inline constexpr double normal_peak = 0.3989422804014327;

/// first + x (second + x (...))
template <class T, class... Rest>
HALFSTEP_SHARED T polynomial([[maybe_unused]] T x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return T(first);
  } else {
    return T(first) + x * polynomial(x, rest...);
  }
}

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

struct Silu : ThroughExp<Silu, 1> {
  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return -x;
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T x, T /*unused*/) {
    return x / (1 + power);
  }
};

/// dy times its derivative at x.
struct SiluSlope : ThroughExp<SiluSlope, 2> {
  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return -x;
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T x, T dy) {
    const T s = 1 / (1 + power);
    return dy * s * (1 + x * (1 - s));
  }
};

/// erf and erfc of z >= 0, given e^(-z^2). FP32 takes Taylor's series near 0, and further out formula 7.1.26 of
/// Abramowitz and Stegun, which is within 1.5e-7.
template <class T>
struct ErrorFunctions {
  HALFSTEP_SHARED ErrorFunctions(T z, [[maybe_unused]] T power) {
    if constexpr (std::is_same_v<T, float>) {
      const T near =
          T(1.1283791670955126) * z *
          polynomial(z * z, 1.0, -1.0 / 3, 1.0 / 10, -1.0 / 42, 1.0 / 216, -1.0 / 1320, 1.0 / 9360, -1.0 / 75600);
      const T t = 1 / (1 + T(0.3275911) * z);
      const T far = power * t * polynomial(t, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429);
      erf = z < T(0.75) ? near : 1 - far;
      erfc = z < T(0.75) ? 1 - near : far;
    } else {
      erf = std::erf(z);
      erfc = std::erfc(z);
    }
  }

  T erf;
  T erfc;
};

/// Phi(x), the chance that a standard normal number is below x, given e^(-x^2 / 2).
template <class T>
HALFSTEP_SHARED T normal_share(T x, T power) {
  const T beyond = ErrorFunctions<T>(Abs()(x) * T(0.7071067811865476), power).erfc / 2;
  return x < 0 ? beyond : 1 - beyond;
}

struct Erf : ThroughExp<Erf, 1> {
  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return -x * x;
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T x, T /*unused*/) {
    const T size = ErrorFunctions<T>(Abs()(x), power).erf;
    return x < 0 ? -size : size;
  }
};

/// x Phi(x)
struct Gelu : ThroughExp<Gelu, 1> {
  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return -x * x / 2;
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T x, T /*unused*/) {
    return x * normal_share(x, power);
  }
};

struct GeluSlope : ThroughExp<GeluSlope, 2> {
  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return -x * x / 2;
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T x, T dy) {
    return dy * (normal_share(x, power) + x * power * T(normal_peak));
  }
};

/// GELU's tanh form, which equals x sigmoid(z) with z = linear x + cubic x^3.
struct TanhGelu : ThroughExp<TanhGelu, 1> {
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

/// dy times its derivative at x, which with s = sigmoid(z) is s + x s (1 - s) z'.
struct TanhGeluSlope : ThroughExp<TanhGeluSlope, 2> {
  template <class T>
  HALFSTEP_SHARED static T exponent(T x) {
    return TanhGelu::exponent(x);
  }
  template <class T>
  HALFSTEP_SHARED static T finish(T power, T x, T dy) {
    const T s = 1 / (1 + power);
    return dy * (s + x * s * (1 - s) * (T(TanhGelu::linear) + T(3 * TanhGelu::cubic) * x * x));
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
    if constexpr (std::is_same_v<T, float>) {
      // The power is at most 1, so the series of log(1 + p) = 2 atanh(p / (2 + p)) is short, and it runs on vectors.
      const T z = power / (2 + power);
      return (x > 0 ? x : 0) + 2 * z * polynomial(z * z, 1.0, 1.0 / 3, 1.0 / 5, 1.0 / 7, 1.0 / 9, 1.0 / 11, 1.0 / 13);
    } else {
      return (x > 0 ? x : 0) + std::log1p(power);
    }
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

/// Leaky ReLU's derivative and, with x for dy, its value.
struct LeakyGate : OnReals<3> {
  template <class T>
  HALFSTEP_SHARED T operator()(T dy, T x, T slope) const {
    return x > 0 ? dy : slope * dy;
  }
};

// From the output y.
struct SigmoidSlope : OnReals<2> {
  template <class T>
  HALFSTEP_SHARED T operator()(T dy, T y) const {
    return dy * y * (1 - y);
  }
};

struct TanhSlope : OnReals<2> {
  template <class T>
  HALFSTEP_SHARED T operator()(T dy, T y) const {
    return dy * (1 - y * y);
  }
};

/// TanhSlope's derivative by y, and its own by each operand.
struct TanhBend : OnReals<3> {
  template <class T>
  HALFSTEP_SHARED T operator()(T a, T b, T c) const {
    return -2 * a * b * c;
  }
};

}  // namespace halfstep::kernels::formula
