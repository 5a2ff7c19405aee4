// The rules of loss scaling. They run on one thread of the device, where the scale and the overflow flags live, so
// that the host need not wait for a backward pass to learn how it went. Every field is a double: each struct is the
// contents of an FP64 tensor.
#pragma once

#include <cmath>

#include "halfstep/core/half.h"

namespace halfstep::kernels {

/// What went wrong in a backward pass.
namespace failure {
inline constexpr double none = 0;
inline constexpr double gradients = 1;  ///< They are not finite, though the loss is.
inline constexpr double forward = 2;    ///< The loss is not finite.
inline constexpr double inherited = 3;  ///< It differentiates a create_graph pass that had failure.
}  // namespace failure

/// See `LiftPass`.
inline constexpr double max_lift = 0x1p40;

struct ScalerState {
  double scale = 1;
  /// Multiplies the scales of single ops. It is 1 unless one of those has overflowed.
  double op_scale = 1;
  /// For a probe's scaler: the most that the pass before it may be lifted.
  double lift_limit = max_lift;
  double clean_steps = 0;

  // Since the last optimizer step:
  double scaled_passes = 0;
  double backed_off = 0;
  double failure = 0;  ///< The first.

  double step_failure = 0;  ///< That of the last step, for its error message.
  double last_scale = 1;    ///< What the last pass used.
};

/// Any lower, and the elements of a large gradient would be subnormal. An op that overflows even so is reported.
inline constexpr double min_op_scale = 0x1p-8;

struct PassState {
  /// The scaler's, when the pass began.
  double scale = 1;
  double lift = 1;
  /// What the gradients are multiplied by.
  double factor = 1;
  /// Makes them true-valued. It is NaN when they must not be used, which every later check then sees.
  double inverse = 1;
  double failure = 0;
  /// Set as the gradients are unscaled.
  double overflowed = 0;
};

/// The power of two that brings a norm to between `target` and twice that, or 1 if none does. It rounds nothing.
HALFSTEP_SHARED double scale_to(double target, double squared_norm) {
  if (squared_norm == 0 || !std::isfinite(squared_norm)) return 1;
  const double exponent = std::ceil(std::log2(target) - std::log2(squared_norm) / 2);
  return std::ldexp(1.0, static_cast<int>(std::fmax(std::fmin(exponent, 100.0), -100.0)));
}

/// Chooses a pass's scale, and judges the loss. The checks are 0 when all is well.
struct BeginPass {
  const ScalerState* scaler;
  PassState* pass;
  bool scaled;
  bool scales_each_op;
  const double* loss_check;
  const double* inherited_check;  ///< May be null.
  const double* lift;             ///< May be null. For a probe: that of the pass that it differentiates.
  const ScalerState* probe;       ///< May be null. The scaler of a probe that will differentiate this pass.

  HALFSTEP_SHARED void operator()() const {
    pass->scale = scaled ? scaler->scale : 1;
    // A probe enters this pass's ops at its own scale over this one. Much below 2^-18, FP16 would lose that.
    if (scaled && probe != nullptr) pass->scale = std::fmin(pass->scale, 0x1p18 * probe->scale);
    pass->lift = lift != nullptr ? *lift : 1;
    pass->factor = scaled && !scales_each_op ? pass->scale * pass->lift : 1;
    pass->failure = *loss_check != 0 ? failure::forward : failure::none;
    if (inherited_check != nullptr && *inherited_check != 0) pass->failure = failure::inherited;
    pass->overflowed = 0;
    pass->inverse = pass->failure == failure::none ? 1 / pass->factor : NAN;
  }
};

/// A scale takes thousands of steps to grow, so a tiny loss cannot wait for it. Gradients that are about to enter FP16
/// with a true norm below 2^-8 are lifted to that, and the scale applies on top.
struct LiftPass {
  PassState* pass;
  const double* squared_norm;
  const ScalerState* probe;  ///< As for `BeginPass`.
  float* lift;

  HALFSTEP_SHARED void operator()() const {
    const double wanted = std::fmax(scale_to(0x1p-8 * pass->factor, *squared_norm), 1.0);
    pass->lift = std::fmin(wanted, probe != nullptr ? probe->lift_limit : max_lift);
    *lift = static_cast<float>(pass->lift);
    pass->factor *= *lift;
    pass->inverse /= *lift;
  }
};

/// The scale of one op's gradient, of `count` elements. Sums of many elements call for a fixed norm, and products of
/// two for a fixed size of each. A norm that goes with the fourth root of the count lies halfway, and serves both.
struct ChooseOpScale {
  const double* squared_norm;
  double count;
  const double* op_scale;  ///< May be null.
  float* scale;
  float* inverse;

  HALFSTEP_SHARED void operator()() const {
    const double target = 2 * std::sqrt(std::sqrt(count)) * (op_scale != nullptr ? *op_scale : 1);
    *scale = static_cast<float>(scale_to(target, *squared_norm));
    *inverse = 1 / *scale;
  }
};

/// Backs off if the gradients overflowed, once in a step at most. No scale can cure the other failures.
struct EndPass {
  ScalerState* scaler;
  PassState* pass;
  bool scaled;
  bool scales_each_op;
  bool is_probe;
  const double* gradient_check;  ///< Null when nobody needs it.
  double backoff_factor;
  double min_scale;

  HALFSTEP_SHARED void operator()() const {
    const bool overflowed = pass->failure == failure::none && gradient_check != nullptr && *gradient_check != 0;
    if (overflowed) pass->failure = failure::gradients;
    if (overflowed && (scaled || scales_each_op) && scaler->backed_off == 0) {
      // Near a minimum the gradient is tiny and the curvature is not, so the lift was wrong and not the scale.
      if (is_probe && pass->lift > 1) {
        scaler->lift_limit = std::fmax(pass->lift / 256, 1.0);
      } else if (scaled) {
        scaler->scale = std::fmax(pass->scale * backoff_factor, min_scale);
      }
      if (scales_each_op) scaler->op_scale = std::fmax(scaler->op_scale / 2, min_op_scale);
      scaler->backed_off = 1;
    }
    if (scaler->failure == failure::none) scaler->failure = pass->failure;
    scaler->scaled_passes += scaled || scales_each_op ? 1 : 0;
    scaler->last_scale = pass->scale;
    scaler->step_failure = scaler->failure;
  }
};

/// Grows the scale after enough clean steps in a row. A second optimizer that steps on the same passes finds none left.
struct EndStep {
  ScalerState* scaler;
  double growth_interval;
  double growth_factor;
  double max_scale;

  HALFSTEP_SHARED void operator()() const {
    if (scaler->scaled_passes > 0) scaler->clean_steps = scaler->failure == failure::none ? scaler->clean_steps + 1 : 0;
    if (scaler->clean_steps >= growth_interval) {
      scaler->scale = std::fmin(scaler->scale * growth_factor, max_scale);
      scaler->op_scale = std::fmin(scaler->op_scale * 2, 1.0);
      scaler->lift_limit = std::fmin(scaler->lift_limit * 2, max_lift);
      scaler->clean_steps = 0;
    }
    scaler->scaled_passes = 0;
    scaler->backed_off = 0;
    scaler->failure = failure::none;
  }
};

}  // namespace halfstep::kernels
