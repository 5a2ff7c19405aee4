// The rules of loss scaling. They run on one thread of the device, where the scale and the overflow flags live, so
// that the host need not wait for a backward pass to learn how it went. Every field is a double: each struct is the
// contents of an FP64 tensor.
#pragma once

#include <cmath>

#include "halfstep/core/half.h"

namespace halfstep::kernels {

/// What went wrong in a backward pass.
namespace trouble {
inline constexpr double none = 0;
inline constexpr double gradients = 1;  ///< They are not finite, though the loss is.
inline constexpr double forward = 2;    ///< The loss is not finite.
inline constexpr double inherited = 3;  ///< It differentiates a create_graph pass that had trouble.
}  // namespace trouble

struct ScalerState {
  double scale = 1;
  double clean_steps = 0;

  // Since the last optimizer step:
  double scaled_passes = 0;
  double backed_off = 0;
  double trouble = 0;  ///< The first.

  double step_trouble = 0;  ///< That of the last step, for its error message.
  double last_scale = 1;    ///< What the last pass used.
};

struct PassState {
  double scale = 1;
  /// Makes the gradients true-valued. It is NaN when they must not be used, which every later check then sees.
  double inverse = 1;
  double trouble = 0;
  /// Set as the gradients are unscaled.
  double overflowed = 0;
};

/// Chooses a pass's scale, and judges the loss. The checks are 0 when all is well.
struct BeginPass {
  const ScalerState* scaler;
  PassState* pass;
  bool scaled;
  const double* loss_check;
  const double* inherited_check;  ///< May be null.
  const double* limit;            ///< May be null. The scale is at most `limit_factor` times this.
  double limit_factor;

  HALFSTEP_SHARED void operator()() const {
    pass->scale = scaled ? scaler->scale : 1;
    if (scaled && limit != nullptr) pass->scale = std::fmin(pass->scale, *limit * limit_factor);
    pass->trouble = *loss_check != 0 ? trouble::forward : trouble::none;
    if (inherited_check != nullptr && *inherited_check != 0) pass->trouble = trouble::inherited;
    pass->overflowed = 0;
    pass->inverse = pass->trouble == trouble::none ? 1 / pass->scale : NAN;
  }
};

/// Backs off if the gradients overflowed, once in a step at most. No scale can mend the other troubles.
struct EndPass {
  ScalerState* scaler;
  PassState* pass;
  bool scaled;
  const double* gradient_check;  ///< Null when nobody needs it.
  double backoff_factor;
  double min_scale;

  HALFSTEP_SHARED void operator()() const {
    const bool overflowed = pass->trouble == trouble::none && gradient_check != nullptr && *gradient_check != 0;
    if (overflowed) pass->trouble = trouble::gradients;
    if (overflowed && scaled && scaler->backed_off == 0) {
      scaler->scale = std::fmax(pass->scale * backoff_factor, min_scale);
      scaler->backed_off = 1;
    }
    if (scaler->trouble == trouble::none) scaler->trouble = pass->trouble;
    scaler->scaled_passes += scaled ? 1 : 0;
    scaler->last_scale = pass->scale;
    scaler->step_trouble = scaler->trouble;
  }
};

/// Grows the scale after enough clean steps in a row. A second optimizer that steps on the same passes finds none left.
struct EndStep {
  ScalerState* scaler;
  double growth_interval;
  double growth_factor;
  double max_scale;

  HALFSTEP_SHARED void operator()() const {
    if (scaler->scaled_passes > 0) scaler->clean_steps = scaler->trouble == trouble::none ? scaler->clean_steps + 1 : 0;
    if (scaler->clean_steps >= growth_interval) {
      scaler->scale = std::fmin(scaler->scale * growth_factor, max_scale);
      scaler->clean_steps = 0;
    }
    scaler->scaled_passes = 0;
    scaler->backed_off = 0;
    scaler->trouble = trouble::none;
  }
};

}  // namespace halfstep::kernels
