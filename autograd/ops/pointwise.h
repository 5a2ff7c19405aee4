// What all elementwise ops share: broadcasting, the result's dtype and layout, and saving only what is needed.
#pragma once

#include <initializer_list>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/kernels/shared/elementwise/formulas.h"

namespace halfstep::detail {

/// What a partial derivative may read: the operands a, b and c, the result y, and y's gradient.
struct Point {
  Tensor dy;
  Operand a;
  Operand b;
  Operand c;
  Tensor y;
};

/// The gradient for one operand, and what must be saved for it. Without a rule it is zero.
struct Partial {
  unsigned kept = keep::nothing;
  Tensor (*rule)(const Point&) = nullptr;
  /// The rule takes several steps, whose 16-bit results would cancel or leave the range, so it runs in FP32 or wider.
  bool is_wide = false;
};

inline constexpr bool in_fp32 = true;

Tensor pointwise(Op op, const kernels::formula::Any& formula, std::initializer_list<Operand> operands,
                 std::initializer_list<Partial> partials);

}  // namespace halfstep::detail
