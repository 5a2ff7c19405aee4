// Ops on each element. Shapes broadcast as in NumPy, and the result has the widest dtype of the tensors. A C++ number
// never widens a floating tensor. Ops of real numbers, such as `div` and `exp`, take integers to float32.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// A tensor or a C++ number. It is only ever made by conversion.
class Operand {
 public:
  Operand(Tensor tensor) : tensor_(std::move(tensor)) {}

  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T number) : number_(static_cast<double>(number)), kind_(float32) {
    if constexpr (std::is_integral_v<T>) {
      integer_ = static_cast<std::int64_t>(number);
      kind_ = std::is_same_v<T, bool> ? boolean : int64;
    }
  }

  // For the library's own use.
  const Tensor& tensor() const { return tensor_; }
  double number() const { return number_; }
  /// Exact, where a double is not.
  std::int64_t integer() const { return integer_; }
  bool is_number() const { return kind_.has_value(); }
  /// Of a number: boolean, int64 or float32.
  std::optional<DType> kind() const { return kind_; }

 private:
  Tensor tensor_;
  double number_ = 0;
  std::int64_t integer_ = 0;
  std::optional<DType> kind_;
};

Tensor add(const Operand& a, const Operand& b);
Tensor sub(const Operand& a, const Operand& b);
Tensor mul(const Operand& a, const Operand& b);
Tensor div(const Operand& a, const Operand& b);
/// Integers to an integer power stay integers.
Tensor pow(const Operand& base, const Operand& exponent);

Tensor neg(const Tensor& x);
Tensor abs(const Tensor& x);
Tensor sign(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
/// Halves go to the even neighbour.
Tensor round(const Tensor& x);
Tensor exp(const Tensor& x);
/// e^x - 1 and log(1 + x), with no loss near 0.
Tensor expm1(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor erf(const Tensor& x);
Tensor sigmoid(const Tensor& x);
/// log(1 + e^x)
Tensor softplus(const Tensor& x);
/// x sigmoid(x)
Tensor silu(const Tensor& x);
/// start + weight (end - start)
Tensor lerp(const Tensor& start, const Tensor& end, const Operand& weight);

struct GeluOptions {
  /// The tanh form, PyTorch's `approximate="tanh"`, which T5 1.1 and GPT-2 use.
  bool approximate = false;
};

Tensor gelu(const Tensor& x, const GeluOptions& options = {});

// These pass NaN on.
Tensor relu(const Tensor& x);
Tensor leaky_relu(const Tensor& x, double negative_slope = 0.01);
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);
Tensor clamp(const Tensor& x, const std::optional<Operand>& min, const std::optional<Operand>& max = {});

/// `condition` is boolean.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);
/// `mask` is boolean, and broadcast to x's shape. A number takes x's dtype: in FP16, -1e9 becomes -65504, the lowest
/// finite value.
Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value);

// These give booleans, which are constants to the tape.
Tensor eq(const Operand& a, const Operand& b);
Tensor ne(const Operand& a, const Operand& b);
Tensor lt(const Operand& a, const Operand& b);
Tensor le(const Operand& a, const Operand& b);
Tensor gt(const Operand& a, const Operand& b);
Tensor ge(const Operand& a, const Operand& b);
Tensor isnan(const Tensor& x);
Tensor isfinite(const Tensor& x);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);

inline Tensor operator-(const Tensor& x) { return neg(x); }
inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return sub(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return mul(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return div(a, b); }
inline Tensor operator==(const Operand& a, const Operand& b) { return eq(a, b); }
inline Tensor operator!=(const Operand& a, const Operand& b) { return ne(a, b); }
inline Tensor operator<(const Operand& a, const Operand& b) { return lt(a, b); }
inline Tensor operator<=(const Operand& a, const Operand& b) { return le(a, b); }
inline Tensor operator>(const Operand& a, const Operand& b) { return gt(a, b); }
inline Tensor operator>=(const Operand& a, const Operand& b) { return ge(a, b); }

// For boolean tensors.
Tensor operator&(const Tensor& a, const Tensor& b);
Tensor operator|(const Tensor& a, const Tensor& b);
inline Tensor operator!(const Tensor& x) { return logical_not(x); }

// `x += y` is `x = x + y`: it points the handle at a new tensor. That would not update a parameter, a buffer, a
// gradient or an optimizer's state, so for those and their views it throws.
Tensor& operator+=(Tensor& x, const Operand& y);
Tensor& operator-=(Tensor& x, const Operand& y);
Tensor& operator*=(Tensor& x, const Operand& y);
Tensor& operator/=(Tensor& x, const Operand& y);

namespace detail {

/// factor dy where a ReLU's result y is above 0.
Tensor relu_backward(const Tensor& dy, const Tensor& y, double factor = 1);

}  // namespace detail
}  // namespace halfstep
