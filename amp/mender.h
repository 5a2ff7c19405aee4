// What is behind amp::MixedPrecision: it explains a step that is not finite, and cures it if FP32 can.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/amp/locator.h"
#include "halfstep/amp/mixed_precision.h"
#include "halfstep/core/random.h"

namespace halfstep::detail {

/// Work in a form that can be run again.
struct StepWork {
  /// The generator, as the work found it.
  RngState start;
  /// Micro-batches of a training step have weights. Inference has none, and one call.
  std::vector<double> weights;
  std::function<Tensor(std::size_t)> result_of;
};

class Mender {
 public:
  Mender(const amp::Policy& policy, const amp::MixedPrecisionOptions& options, std::vector<std::string> modules,
         std::vector<std::pair<std::string, Tensor>> parameters);

  /// Replays it at loss scale 1, and promotes until that is finite. It returns false if it was finite at once, and
  /// throws `NotFinite`, having promoted nothing, if it cannot or may not.
  bool mend(const StepWork& work);

  /// Unless it has been made already.
  void promote(const amp::Promotion& promotion);

  // Before and after each step. How training began, and where it is now, tell a diverging run from an overflow.
  void note_weights();
  void note_loss(double loss);

  /// Throws unless saved state is for this model.
  void check_fits(const amp::Policy& saved, const Tensor& saved_norms) const;

  amp::Policy policy;
  amp::MixedPrecisionOptions options;
  amp::GradScaler scaler;
  std::vector<amp::Promotion> promotions;
  /// The finite ones.
  std::optional<double> first_loss;
  double last_loss = 0;
  Tensor first_norms;
  /// That of the latest step that was applied.
  std::optional<double> good_scale;

 private:
  struct Outcome {
    std::optional<Origin> origin;
    double loss = 0;
  };

  Outcome replay(const StepWork& work, const std::optional<amp::Policy>& trial) const;
  void require_curable(const StepWork& work) const;
  std::optional<std::string> growth() const;
  std::string cure_for(const Site& site, const amp::Policy& trial) const;
  /// The squared norm of each parameter.
  Tensor norms() const;

  std::vector<std::string> modules_;
  std::vector<std::pair<std::string, Tensor>> parameters_;
};

}  // namespace halfstep::detail
