// Whether a step is applied. That is decided on the device, so that the host need not wait for the gradients.
#pragma once

#include <cmath>

#include "halfstep/core/element.h"
#include "halfstep/kernels/shared/rows/row_wise.h"
#include "halfstep/kernels/shared/scaling.h"

namespace halfstep::kernels {

/// An optimizer's record of its latest step: the contents of an FP64 tensor.
struct StepState {
  double steps = 0;  ///< Applied so far.
  double skips_in_a_row = 0;
  double applied = 0;
  double grad_norm = 0;
  double clip_factor = 1;
  double lr = 0;

  // Of its backward passes.
  double failure = 0;
  double scale = 1;
  /// It was skipped for something that a lower scale will not cure.
  double unexplained = 0;

  // Only for the host to read, so that one copy tells it everything.
  double loss = NAN;
  double next_scale = 1;
  double probe_scale = 0;
  double hessian_trace = 0;
};

/// Decides whether a step is applied, and how much its gradients are clipped.
struct JudgeStep {
  StepState* step;
  const ScalerState* scaler;
  const double* squared_norm;
  const double* other_squares;  ///< May be null. The sum of squares of whatever else the update reads.
  double largest_square;        ///< That the optimizer's state can hold.
  double max_grad_norm;         ///< 0 for none.
  double lr;
  const double* graph_lr;  ///< In a graph, it takes the place of `lr`.
  double min_scale;

  HALFSTEP_SHARED void operator()() const {
    step->grad_norm = std::sqrt(*squared_norm);
    step->clip_factor = max_grad_norm > 0 && step->grad_norm > max_grad_norm ? max_grad_norm / step->grad_norm : 1;
    const double clipped = step->grad_norm * step->clip_factor;  // A NaN fails the comparisons too.
    const bool others_fit = other_squares == nullptr || *other_squares <= largest_square;
    step->applied = clipped * clipped <= largest_square && others_fit ? 1 : 0;
    step->failure = scaler->step_failure;
    step->scale = scaler->last_scale;
    step->lr = graph_lr != nullptr ? *graph_lr : lr;
    const bool is_at_floor = !std::isfinite(step->grad_norm) && (step->scale <= 1 || step->scale <= min_scale);
    step->unexplained = step->applied == 0 && (step->failure == failure::forward || is_at_floor) ? 1 : 0;
  }
};

struct CountStep {
  StepState* step;
  // Each of these may be null.
  Rows loss;
  const ScalerState* scaler;
  const ScalerState* probe_scaler;

  HALFSTEP_SHARED void operator()() const {
    step->steps += step->applied;
    step->skips_in_a_row = step->applied != 0 ? 0 : step->skips_in_a_row + 1;
    step->loss = loss.data != nullptr ? detail::load<double>(loss.data, loss.dtype, 0) : NAN;
    step->next_scale = scaler != nullptr ? scaler->scale : 1;
    step->probe_scale = probe_scaler != nullptr ? probe_scaler->scale : 0;
  }
};

}  // namespace halfstep::kernels
