#pragma once

#include "halfstep/apps/train/fit.h"

namespace halfstep::train {

/// Scores the model in eval mode, by `options.validate` or else on `options.valid`. Every rank gets the whole result.
Validation run_validation(nn::Module& model, const amp::MixedPrecision& amp, const LossOf& loss_of,
                          const FitOptions& options, Device device);

}  // namespace halfstep::train
