#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "halfstep/amp/autocast/autocast.h"
#include "halfstep/amp/scaling/grad_scaler.h"
#include "halfstep/amp/trace/trace.h"

namespace halfstep {

namespace detail {
class OverflowRecovery;
}

namespace amp {

enum class OnOverflow : std::uint8_t {
  /// Keeps the smallest part of the model that cures it in FP32, and tries again.
  promote,
  /// Throws `NotFinite`, with what `promote` would have kept.
  stop,
};

struct Promotion {
  /// As `Policy::keep_fp32` takes it.
  std::string kept;
  /// What overflowed, as a sentence.
  std::string reason;
};

struct MixedPrecisionOptions {
  DType dtype = float16;
  /// By default the one that the optimizer was given or, failing that, the policy's in FP16, and otherwise none.
  std::optional<GradScalerOptions> scaler = {};
  OnOverflow on_overflow = OnOverflow::promote;
  /// Called once for each.
  std::function<void(const Promotion&)> on_promotion = {};
};

/// A model's precision: its policy, which grows as it recovers from overflows, and its scaler. `initialize` makes one,
/// and copies share their state.
///
/// `optimizer.step(amp, loss_of)` trains under it, and `amp.run(work)` infers. When a result is not finite they call
/// the function again with the same random numbers to find out why, so it should have no side effects but batch norm's.
/// What FP32 would not cure throws `NotFinite`, which names the cause.
class MixedPrecision {
 public:
  /// With the promotions so far.
  [[nodiscard]] Autocast autocast() const { return Autocast(dtype(), {.policy = policy()}); }
  const Policy& policy() const;
  /// float32 at O0.
  DType dtype() const;
  const GradScaler& scaler() const;
  const std::vector<Promotion>& promotions() const;
  /// Whether a step has run out of memory, and so turned the model's `recompute` on.
  bool is_recomputing() const;

  /// Returns `work()`, from under `autocast()`. It has overflowed if an FP16 op has, whatever it returns. It has also
  /// failed if it returns a tensor with NaN or +inf, or throws `NotFinite`. A mask's -inf is neither.
  template <class Work>
  auto run(const Work& work) const {
    std::optional<std::invoke_result_t<const Work&>> result;
    run_checked([&]() -> Tensor {
      result.emplace(work());
      if constexpr (std::is_same_v<decltype(result), std::optional<Tensor>>) return *result;
      return {};
    });
    return std::move(*result);
  }

  /// `amp::trace` under `autocast()`, at the present loss scale.
  Trace trace(const std::function<Tensor()>& loss_of) const;

  /// The promotions, `is_recomputing`, and what it knows of the run's first step. The scaler's state is saved with its
  /// optimizer.
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state) const;

  // For the library's own use.
  MixedPrecision(const Policy& policy, const MixedPrecisionOptions& options, std::vector<std::string> modules,
                 std::vector<std::pair<std::string, Tensor>> parameters);
  detail::OverflowRecovery& impl() const { return *impl_; }

 private:
  void run_checked(const std::function<Tensor()>& work) const;

  std::shared_ptr<detail::OverflowRecovery> impl_;
};

/// Sets an `nn::Module` up for a policy. At O3 that converts its weights to 16 bits.
template <class Model>
MixedPrecision initialize(Model& model, const Policy& policy = {}, const MixedPrecisionOptions& options = {}) {
  MixedPrecision amp(policy.for_model(model.tree()), options, model.module_names(), model.named_parameters());
  if (policy.level() == 3) model.to(options.dtype);
  return amp;
}

/// Apex's `amp.initialize(model, optimizer, opt_level)`. It also gives the optimizer the level's scaler, unless that
/// was given one, and makes it refuse a loss that was not computed under `autocast()`.
template <class Model, class Optimizer>
  requires requires(Optimizer& optimizer) { optimizer.set_scaler(GradScaler()); }
MixedPrecision initialize(Model& model, Optimizer& optimizer, const std::string& level,
                          const MixedPrecisionOptions& options = {}) {
  MixedPrecision amp = initialize(model, Policy::opt_level(level), options);
  optimizer.join(amp, /*expects_autocast=*/true);
  return amp;
}

}  // namespace amp
}  // namespace halfstep
