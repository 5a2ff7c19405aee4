#include "halfstep/autograd/ops/elementwise.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/pointwise.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/layout.h"

namespace halfstep {

using namespace detail;
namespace formula = kernels::formula;

namespace {

constexpr Partial unchanged = {keep::nothing, [](const Point& p) { return p.dy; }};
constexpr Partial negated = {keep::nothing, [](const Point& p) { return -p.dy; }};

/// All of dy where an operand of maximum or minimum won, and half of it in a tie.
Tensor share_of(const Point& p, const Tensor& lost) { return where(lost, 0, where(p.a == p.b, p.dy / 2, p.dy)); }

// x^p has derivative p x^(p - 1). At p = 0 that must be 0, not 0 * inf, or the powers of 0 turn to NaN at higher
// orders.
Tensor pow_by_base(const Point& p) {
  if (!p.b.is_number()) return p.dy * p.b * pow(where(logical_and(p.a == 0, p.b == 0), 1, p.a), p.b - 1);
  const double exponent = p.b.number();
  if (exponent == 0) return {};
  if (exponent == 1) return p.dy;
  return p.dy * exponent * (exponent == 2 ? p.a.tensor() : pow(p.a, exponent - 1));
}

Tensor pow_by_exponent(const Point& p) {
  if (p.a.is_number()) return p.dy * p.y * (p.a.number() == 0 ? 0 : std::log(p.a.number()));
  return p.dy * p.y * log(where(p.a == 0, 1, p.a));
}

/// A number as a 16-bit tensor would hold it, so that a stored 0.1 equals 0.1. One beyond its range stays as it is.
Operand rounded_like(const Operand& number, const Tensor& x) {
  if (!number.is_number() || !x.defined() || !is_16_bit(x.dtype())) return number;
  const double rounded = visit_floating(
      x.dtype(), [&](auto stored) { return convert<double>(convert<decltype(stored)>(number.number())); });
  return std::isnormal(rounded) ? rounded : number;
}

Tensor compare(const formula::Any& test, const Operand& a, const Operand& b) {
  return pointwise(Op::compare, test, {rounded_like(a, b.tensor()), rounded_like(b, a.tensor())}, {});
}

/// `bound` where x is `beyond` it, and where it is NaN.
Tensor bounded(const Tensor& x, const Tensor& beyond, const Operand& bound) {
  if (!bound.is_number()) return where(logical_or(beyond, isnan(bound.tensor())), bound, x);
  return where(std::isnan(bound.number()) ? ones_like(beyond) : beyond, bound, x);
}

Operand fill_value(const Operand& value, DType dtype) {
  const double number = value.number();
  if (!value.is_number()) return value;
  if (dtype == boolean) return number != 0;
  if (!is_floating(dtype)) {
    require_in_range("masked_fill", number, dtype);
    return value.kind() == float32 ? convert<std::int64_t>(number) : value;
  }
  if (dtype == float64 || !std::isfinite(number)) return value;
  const double largest = dtype == float16 ? 65504 : (dtype == bfloat16 ? 0x1.fep127 : 0x1.fffffep127);
  return std::clamp(number, -largest, largest);
}

Tensor truth(const Tensor& x) { return x.dtype() == boolean ? x : x != 0; }

/// PyTorch's operators would take integers bit by bit.
Tensor as_mask(char op, const Tensor& x) {
  require(x.dtype() == boolean, "{}: needs boolean tensors, got {}. Compare it with something.", op, x.dtype());
  return x;
}

Tensor& rebind(Tensor& x, const Tensor& result) {
  const bool is_unseen = x.is_sole_owner() && !x.requires_grad();
  require(x.impl().role == Role::value || repeats_elements(x.shape(), x.strides()) || is_unseen,
          "+=, -=, *= and /= make a new tensor, which would leave this parameter, buffer, gradient or optimizer state "
          "as it is. To change it, call hs::assign(x, x + y); for a new tensor, write z = x + y.");
  return x = result;
}

}  // namespace

Tensor add(const Operand& a, const Operand& b) {
  return pointwise(Op::add, formula::Add(), {a, b}, {unchanged, unchanged});
}
Tensor sub(const Operand& a, const Operand& b) {
  return pointwise(Op::sub, formula::Sub(), {a, b}, {unchanged, negated});
}
Tensor neg(const Tensor& x) { return pointwise(Op::neg, formula::Neg(), {x}, {negated}); }

Tensor mul(const Operand& a, const Operand& b) {
  return pointwise(Op::mul, formula::Mul(), {a, b},
                   {{keep::x1, [](const Point& p) { return p.dy * p.b; }},  //
                    {keep::x0, [](const Point& p) { return p.dy * p.a; }}});
}

// dy/db = -a / b^2, taken in two steps since b^2 alone may overflow.
Tensor div(const Operand& a, const Operand& b) {
  return pointwise(Op::div, formula::Div(), {a, b},
                   {{keep::x1, [](const Point& p) { return p.dy / p.b; }},
                    {keep::x0 | keep::x1, [](const Point& p) { return -(p.dy * (p.a / p.b / p.b)); }, in_fp32}});
}

Tensor pow(const Operand& base, const Operand& exponent) {
  const bool is_integer = base.tensor().defined() && !is_floating(base.tensor().dtype());
  require(!is_integer || exponent.kind() != int64 || exponent.number() >= 0,
          "pow: integers to the power {0} would truncate to 0. For a floating result, write hs::pow(x, {0}.0).",
          exponent.integer());
  formula::Any kernel = formula::Pow();
  if (exponent.number() == 2) kernel = formula::Square();
  if (exponent.number() == 3) kernel = formula::Cube();
  return pointwise(Op::pow, kernel, {base, exponent},
                   {{keep::x0 | keep::x1, pow_by_base, in_fp32}, {keep::x0 | keep::y, pow_by_exponent, in_fp32}});
}

Tensor abs(const Tensor& x) {
  return pointwise(Op::abs, formula::Abs(), {x},
                   {{keep::x0, [](const Point& p) { return p.dy * sign(p.a.tensor()); }}});
}

Tensor sign(const Tensor& x) { return pointwise(Op::sign, formula::Sign(), {x}, {}); }

Tensor floor(const Tensor& x) {
  return is_floating(x.dtype()) ? pointwise(Op::floor, formula::Floor(), {x}, {}) : clone(x);
}
Tensor round(const Tensor& x) {
  return is_floating(x.dtype()) ? pointwise(Op::round, formula::Round(), {x}, {}) : clone(x);
}
Tensor ceil(const Tensor& x) { return is_floating(x.dtype()) ? -floor(-x) : clone(x); }

Tensor expm1(const Tensor& x) {
  return pointwise(Op::expm1, formula::Expm1(), {x},
                   {{keep::x0, [](const Point& p) { return p.dy * exp(p.a.tensor()); }, in_fp32}});
}

Tensor log1p(const Tensor& x) {
  return pointwise(Op::log1p, formula::Log1p(), {x},
                   {{keep::x0, [](const Point& p) { return p.dy / (1 + p.a); }, in_fp32}});
}

Tensor exp(const Tensor& x) {
  return pointwise(Op::exp, formula::Exp(), {x}, {{keep::y, [](const Point& p) { return p.dy * p.y; }}});
}

Tensor log(const Tensor& x) {
  return pointwise(Op::log, formula::Log(), {x}, {{keep::x0, [](const Point& p) { return p.dy / p.a; }}});
}

Tensor sqrt(const Tensor& x) {
  return pointwise(Op::sqrt, formula::Sqrt(), {x}, {{keep::y, [](const Point& p) { return p.dy / (2 * p.y); }}});
}

// y = x^(-1/2), so dy/dx = -y^3 / 2.
Tensor rsqrt(const Tensor& x) {
  return pointwise(Op::rsqrt, formula::Rsqrt(), {x},
                   {{keep::y, [](const Point& p) { return -0.5 * p.dy * p.y * p.y * p.y; }, in_fp32}});
}

Tensor sin(const Tensor& x) {
  return pointwise(Op::sin, formula::Sin(), {x}, {{keep::x0, [](const Point& p) { return p.dy * cos(p.a.tensor()); }}});
}

Tensor cos(const Tensor& x) {
  return pointwise(Op::cos, formula::Cos(), {x},
                   {{keep::x0, [](const Point& p) { return -p.dy * sin(p.a.tensor()); }}});
}

Tensor erf(const Tensor& x) {
  return pointwise(
      Op::erf, formula::Erf(), {x},
      {{keep::x0, [](const Point& p) { return p.dy * (2 * std::numbers::inv_sqrtpi * exp(-(p.a * p.a))); }, in_fp32}});
}

Tensor lerp(const Tensor& start, const Tensor& end, const Operand& weight) {
  const Call call(Op::lerp, {start, end, weight.tensor()}, {.optional_from = 2, .kernel_widens = true});
  call.require_floating();
  const Tensor from = cast(start, widened(call.dtype()));
  const Tensor step = end - from;
  // Going from the nearer end gives each end exactly.
  if (weight.is_number()) {
    const double w = weight.number();
    return cast(w < 0.5 ? from + w * step : end - (1 - w) * step, call.dtype());
  }
  const Tensor w = cast(weight.tensor(), step.dtype());
  return cast(where(w < 0.5, from + w * step, end - (1 - w) * step), call.dtype());
}

Tensor maximum(const Operand& a, const Operand& b) {
  return pointwise(Op::maximum, formula::Maximum(), {a, b},
                   {{keep::x0 | keep::x1, [](const Point& p) { return share_of(p, p.a < p.b); }},
                    {keep::x0 | keep::x1, [](const Point& p) { return share_of(p, p.b < p.a); }}});
}

Tensor minimum(const Operand& a, const Operand& b) {
  return pointwise(Op::minimum, formula::Minimum(), {a, b},
                   {{keep::x0 | keep::x1, [](const Point& p) { return share_of(p, p.b < p.a); }},
                    {keep::x0 | keep::x1, [](const Point& p) { return share_of(p, p.a < p.b); }}});
}

Tensor clamp(const Tensor& x, const std::optional<Operand>& min, const std::optional<Operand>& max) {
  require(min || max, "clamp: needs a lower or an upper bound");
  const Tensor raised = min ? bounded(x, x < *min, *min) : x;
  return max ? bounded(raised, raised > *max, *max) : raised;
}

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  require(condition.dtype() == boolean, "where: the condition must be boolean, got {}. Compare it with something.",
          condition.dtype());
  return pointwise(Op::where, formula::Where(), {condition, a, b},
                   {{},
                    {keep::x0, [](const Point& p) { return where(p.a.tensor(), p.dy, 0); }},
                    {keep::x0, [](const Point& p) { return where(p.a.tensor(), 0, p.dy); }}});
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value) {
  require(mask.dtype() == boolean, "masked_fill: the mask must be boolean, got {}. Write mask == 0 or mask != 0.",
          mask.dtype());
  return where(expand(mask, x.shape()), fill_value(value, x.dtype()), x);
}

Tensor eq(const Operand& a, const Operand& b) { return compare(formula::Equal(), a, b); }
Tensor ne(const Operand& a, const Operand& b) { return compare(formula::Unequal(), a, b); }
Tensor lt(const Operand& a, const Operand& b) { return compare(formula::Less(), a, b); }
Tensor le(const Operand& a, const Operand& b) { return compare(formula::AtMost(), a, b); }
Tensor gt(const Operand& a, const Operand& b) { return lt(b, a); }
Tensor ge(const Operand& a, const Operand& b) { return le(b, a); }
Tensor isnan(const Tensor& x) { return ne(x, x); }
Tensor isfinite(const Tensor& x) { return abs(alias(x)) < std::numeric_limits<double>::infinity(); }
Tensor logical_and(const Tensor& a, const Tensor& b) { return minimum(truth(a), truth(b)); }
Tensor logical_or(const Tensor& a, const Tensor& b) { return maximum(truth(a), truth(b)); }
Tensor logical_not(const Tensor& x) { return x == 0; }

Tensor operator&(const Tensor& a, const Tensor& b) { return logical_and(as_mask('&', a), as_mask('&', b)); }
Tensor operator|(const Tensor& a, const Tensor& b) { return logical_or(as_mask('|', a), as_mask('|', b)); }

Tensor& operator+=(Tensor& x, const Operand& y) { return rebind(x, x + y); }
Tensor& operator-=(Tensor& x, const Operand& y) { return rebind(x, x - y); }
Tensor& operator*=(Tensor& x, const Operand& y) { return rebind(x, x * y); }
Tensor& operator/=(Tensor& x, const Operand& y) { return rebind(x, x / y); }

}  // namespace halfstep
