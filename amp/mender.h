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

/// Work that went wrong, in a form that can be run again.
struct Failure {
  /// The generator, as the work found it.
  RngState start;
  /// Micro-batches of a training step have weights. Inference has none, and one call.
  std::vector<double> weights;
  std::function<Tensor(std::size_t)> work;
};

class Mender {
 public:
  Mender(const amp::Policy& policy, const amp::MixedPrecisionOptions& options, std::vector<std::string> modules,
         std::vector<std::pair<std::string, Tensor>> parameters);

  /// Replays it at loss scale 1, and promotes until that is finite. It returns false if it was finite at once, and
  /// throws `NotFinite`, having promoted nothing, if it cannot or may not.
  bool mend(const Failure& failure);

  /// Before each update. How training began, and where it is now, tell a diverging run from an overflow.
  void note_loss(const Tensor& loss);
  /// Throws unless saved state is for this model.
  void check_fits(const amp::Policy& saved, const Tensor& saved_norms) const;
  bool has_started() const { return first_loss.defined(); }

  amp::Policy policy;
  amp::MixedPrecisionOptions options;
  amp::GradScaler scaler;
  std::vector<amp::Promotion> promotions;
  /// On the device, and undefined until the first step.
  Tensor first_loss;
  Tensor first_norms;
  Tensor last_loss;
  /// That of the latest step that was applied.
  std::optional<double> good_scale;

 private:
  struct Outcome {
    std::optional<Origin> origin;
    double loss = 0;
  };

  Outcome replay(const Failure& failure, const std::optional<amp::Policy>& trial) const;
  void require_curable(const Failure& failure) const;
  std::optional<std::string> growth() const;
  std::string cure_for(const Site& site, const amp::Policy& trial) const;
  /// The squared norm of each parameter.
  Tensor norms() const;

  std::vector<std::string> modules_;
  std::vector<std::pair<std::string, Tensor>> parameters_;
};

}  // namespace halfstep::detail
