// From flags to the library's objects.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "halfstep/apps/flags.h"
#include "halfstep/halfstep.h"

namespace halfstep::app {

Device choose_device(const std::string& name);

class Precision {
 public:
  Precision(const PrecisionFlags& flags, Device device, const nn::Module& model);

  [[nodiscard]] amp::Autocast autocast() const { return amp::Autocast(dtype_, {.policy = policy_}); }
  const amp::GradScaler& scaler() const { return scaler_; }

  /// As the flag spells it.
  std::string name() const;
  /// For people, with the reason if it was chosen for them.
  const std::string& description() const { return description_; }

 private:
  DType dtype_;
  amp::Policy policy_;
  amp::GradScaler scaler_;
  std::string description_;
};

/// What suits a model, for when the flags are silent.
struct OptimizerDefaults {
  double lr;
  double weight_decay;
  std::int64_t block_size = 1;
};

std::unique_ptr<optim::Optimizer> make_optimizer(const OptimizerFlags& flags, const OptimizerDefaults& defaults,
                                                 const nn::Module& model, const amp::GradScaler& scaler);

optim::Schedule make_schedule(const Flags& flags, std::int64_t steps);

}  // namespace halfstep::app
