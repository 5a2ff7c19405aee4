// What `resnet18 curvature` and `t5 curvature` share.
#pragma once

#include "halfstep/apps/cli/commands.h"
#include "halfstep/apps/cli/examples.h"

namespace halfstep::app {

/// Refuses an --output that cannot take the page. It is quick, so it comes before any model is loaded.
void check_curvature_flags(const Flags& flags);

struct CurvatureTask {
  const nn::Module& model;
  const amp::MixedPrecision& amp;
  /// Examples in the data, how many of them to use if the flags are silent, and what they are called.
  std::int64_t size;
  std::int64_t usual_count;
  std::string unit;
  /// On the model's device. The loss is a mean over the batch's terms, of which an example has `terms_of`.
  std::function<train::Batch(const Examples&)> batch_of;
  train::LossOf loss_of;
  std::function<std::int64_t(std::int64_t)> terms_of = [](std::int64_t /*example*/) { return 1; };
};

Output measure_curvature(const CurvatureTask& task, const Flags& flags);

}  // namespace halfstep::app
