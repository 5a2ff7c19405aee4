// The arithmetic of the plain elementwise ops, for one element. T is float, double or int64_t; 16-bit operands arrive
// widened to float. Choices are written so that NaN passes through, which fmax and fmin do not allow.
#pragma once

#include <cmath>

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
struct Log1p : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::log1p(x); } };
struct Expm1 : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::expm1(x); } };
struct Floor : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::floor(x); } };
struct Round : OnReals<1> { template <class T> HALFSTEP_SHARED T operator()(T x) const { return std::rint(x); } };

struct Add : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a + b; } };
struct Sub : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a - b; } };
struct Mul : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a * b; } };
struct Div : OnReals<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T b) const { return a / b; } };

struct Square : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T /*two*/) const { return a * a; } };
struct Cube : OnNumbers<2> { template <class T> HALFSTEP_SHARED T operator()(T a, T /*three*/) const { return a * a * a; } };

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

struct Where : OnNumbers<3> {
  template <class T>
  HALFSTEP_SHARED T operator()(T condition, T a, T b) const {
    return condition != 0 ? a : b;
  }
};

}  // namespace halfstep::kernels::formula
