// What is behind amp::MixedPrecision: it explains a step that is not finite, and cures it if FP32 can.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/amp/mixed_precision.h"
#include "halfstep/amp/overflow/nan_tracer.h"

namespace halfstep::detail {

/// Work in a form that can be run again.
struct StepWork {
  Snapshot start;
  /// Micro-batches of a training step have weights. Inference has none, and one call.
  std::vector<double> weights;
  std::function<Tensor(std::size_t)> result_of;
};

/// The weights are not finite, or have diverged, and so are not worth saving.
class SpoiledWeights : public NotFinite {
 public:
  using NotFinite::NotFinite;
};

class OverflowRecovery {
 public:
  OverflowRecovery(const amp::Policy& policy, const amp::MixedPrecisionOptions& options,
                   std::vector<std::string> modules, std::vector<std::pair<std::string, Tensor>> parameters);

  /// Reruns it at loss scale 1, and promotes until that is finite. It returns false if it was finite at once, and
  /// throws `NotFinite`, having promoted nothing, if it cannot or may not.
  bool recover(const StepWork& work);

  /// Unless it has been made already.
  void promote(const amp::Promotion& promotion);

  /// For a step that has run out of memory. It returns false if the model recomputes already.
  bool start_recomputing();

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
  bool is_recomputing = false;

 private:
  struct Outcome {
    std::optional<Origin> origin;
    double loss = 0;
  };

  Outcome rerun(const StepWork& work, const std::optional<amp::Policy>& trial) const;
  void require_curable(const StepWork& work) const;
  std::optional<std::string> growth() const;
  std::string cure_for(const Site& site, const amp::Policy& trial) const;
  /// The squared norm of each parameter.
  Tensor norms() const;

  std::vector<std::string> modules_;
  std::vector<std::pair<std::string, Tensor>> parameters_;
};

}  // namespace halfstep::detail
