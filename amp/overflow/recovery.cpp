#include "halfstep/amp/overflow/recovery.h"

#include <algorithm>
#include <cmath>

#include "halfstep/amp/autocast/dispatch_table.h"
#include "halfstep/amp/autocast/table_hook.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/check.h"

namespace halfstep::detail {
namespace {

template <class Failure = NotFinite, class... Args>
[[noreturn]] void give_up(fmt::format_string<const Args&...> message, const Args&... args) {
  throw Failure(fmt::format(message, args...));
}

std::string place_of(const Origin& origin) {
  return fmt::format("{}{} {}", origin.in_backward ? "the gradient of " : "", name_of(origin.site.op),
                     origin.site.module.empty() ? "at the top level" : "in '" + origin.site.module + "'");
}

amp::GradScalerOptions scaler_for(const amp::Policy& policy, const amp::MixedPrecisionOptions& options) {
  return options.scaler.value_or(options.dtype == float16 ? policy.scaler_options()
                                                          : amp::GradScalerOptions{.enabled = false});
}

}  // namespace

OverflowRecovery::OverflowRecovery(const amp::Policy& policy, const amp::MixedPrecisionOptions& options,
                                   std::vector<std::string> modules,
                                   std::vector<std::pair<std::string, Tensor>> parameters)
    : policy(policy),
      options(options),
      scaler(scaler_for(policy, options)),
      modules_(std::move(modules)),
      parameters_(std::move(parameters)) {
  require(is_16_bit(options.dtype) || options.dtype == float32,
          "initialize: .dtype must be float16, bfloat16 or float32, got {}", options.dtype);
  policy.check(modules_);
  if (policy.level() == 0) this->options.dtype = float32;
}

OverflowRecovery::Outcome OverflowRecovery::rerun(const StepWork& work, const std::optional<amp::Policy>& trial) const {
  const Rerun guard(work.start);
  const amp::Autocast autocast = trial ? amp::Autocast(options.dtype, {.policy = trial}) : all_in_fp32(policy.model());
  NanTracer tracer;
  Outcome outcome;
  try {
    if (work.weights.empty()) tracer.require_sound(work.result_of(0));
    for (std::size_t i = 0; i < work.weights.size(); ++i) {
      const Tensor loss = work.result_of(i);
      tracer.require_finite(loss);
      outcome.loss += work.weights[i] * loss.item();
      const Tensor seed = full_like(loss, work.weights[i]);
      Pass pass = plan_backward(loss);
      const auto check = [&](std::size_t /*target*/, const Tensor& gradient) { tracer.require_finite(gradient); };
      pass.run({seed}, {.retain_graph = true, .scales_each_op = pass.needs_op_scales(false), .take = check});
    }
  } catch (const NotFinite&) {
    if (!tracer.culprit()) throw;
    outcome.origin = tracer.culprit();
  }
  return outcome;
}

Tensor OverflowRecovery::norms() const {
  const ContextGuard plain({.recording = false});
  if (parameters_.empty()) return zeros({0});
  std::vector<Tensor> all;
  for (const auto& [name, parameter] : parameters_) {
    all.push_back(to(sum_of_squares({&parameter, 1}, parameter.device()), parameters_[0].second.device()));
  }
  return stack(all, 0);
}

void OverflowRecovery::note_weights() {
  if (!first_loss) first_norms = norms();
}

void OverflowRecovery::note_loss(double loss) {
  if (!std::isfinite(loss)) return;
  first_loss = first_loss.value_or(loss);
  last_loss = loss;
}

void OverflowRecovery::check_fits(const amp::Policy& saved, const Tensor& saved_norms) const {
  saved.check(modules_);
  require(!saved_norms.defined() || saved_norms.numel() == std::ssize(parameters_),
          "load_state_dict: the state is for another model than this one, of {} parameters", parameters_.size());
}

// Biases and gains often start at or near zero, so only matrices and convolutions' weights are asked.
std::optional<std::string> OverflowRecovery::growth() const {
  if (!first_loss) return std::nullopt;
  const std::vector<double> then = first_norms.to_vector<double>();
  const std::vector<double> now = norms().to_vector<double>();
  std::optional<std::string> sentence;
  double most = 2;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const double factor = std::sqrt(now[i] / then[i]);
    if (parameters_[i].second.dim() < 2 || then[i] == 0 || factor < most) continue;
    most = factor;
    sentence = fmt::format("'{}' has grown {:.3g} times since the first step", parameters_[i].first, factor);
  }
  return sentence;
}

void OverflowRecovery::require_curable(const StepWork& work) const {
  using Kind = Origin::Kind;
  for (const auto& [name, parameter] : parameters_) {
    if (!all_finite(parameter)) {
      give_up<SpoiledWeights>(
          "The weights are not finite: '{}' holds NaN or infinity. Load them again, or from an earlier save.", name);
    }
  }
  const Outcome exact = rerun(work, std::nullopt);
  const std::optional<Origin>& origin = exact.origin;
  if (origin && (origin->kind == Kind::given_nan || origin->kind == Kind::given_infinity)) {
    give_up(
        "The input is not finite: {} reads a tensor of shape {} that holds {}. No precision can cure that; clean the "
        "data.",
        place_of(*origin), origin->shape, origin->kind == Kind::given_nan ? "NaN" : "infinity");
  }
  // Weights may also grow in a long and healthy run, but then the loss has fallen.
  const std::optional<std::string> grown = growth();
  const double loss = grown && work.weights.empty() ? last_loss : exact.loss;
  if (grown && (origin || loss >= *first_loss)) {
    give_up<SpoiledWeights>("Training has diverged: {}, and {}. Lower the learning rate, or clip the gradients.",
                            *grown,
                            origin ? place_of(*origin) + " is not finite even in FP32"
                                   : fmt::format("the loss, which began at {:.3g}, is {:.3g}", *first_loss, loss));
  }
  if (origin) {
    give_up(
        "FP32 would not be finite either: {} gives {} from finite inputs. Look there for a division by zero, a log "
        "or root of zero or less, or a value out of range.",
        place_of(*origin), origin->kind == Kind::nan ? "NaN" : "infinity");
  }
}

// A module with others inside has only the one op promoted. If that is in FP32 already, the fault lies in what reaches
// it, such as a value that underflowed, and the net widens to the modules around it.
std::string OverflowRecovery::cure_for(const Site& site, const amp::Policy& trial) const {
  const auto is_inside = [&](const std::string& name) { return name.starts_with(site.module + '.'); };
  const bool is_leaf = !site.module.empty() && std::ranges::none_of(modules_, is_inside);
  if (!trial.keeps_fp32(site.op, site.module) && !only_moves(site.op) && !is_only_in_backward(site.op)) {
    return is_leaf ? site.module : fmt::format("{}:{}", site.module, name_of(site.op));
  }
  for (std::string module = site.module; !module.empty();
       module.resize(module.find('.') == std::string::npos ? 0 : module.rfind('.'))) {
    if (!trial.keeps_fp32(Op::leaf, module) && std::ranges::count(modules_, module) > 0) return module;
  }
  return "*";
}

bool OverflowRecovery::recover(const StepWork& work) {
  amp::Policy trial = policy;
  std::vector<amp::Promotion> found;
  while (const std::optional<Origin> origin = rerun(work, trial).origin) {
    if (found.empty()) require_curable(work);
    const std::string reason = fmt::format("{} leaves the range of {}", place_of(*origin), options.dtype);
    if (trial.keeps_fp32(Op::leaf, "")) give_up("The result is not finite: {}, and no policy reaches it.", reason);
    found.push_back({cure_for(origin->site, trial), reason});
    trial.keep_fp32(found.back().kept);
  }
  if (!found.empty() && options.on_overflow == amp::OnOverflow::stop) {
    std::string calls;
    for (const amp::Promotion& promotion : found) calls += fmt::format(".keep_fp32(\"{}\")", promotion.kept);
    give_up("Overflow: {}, which no loss scale can cure. Use BF16, or keep in FP32 what cures it: policy{}",
            found[0].reason, calls);
  }
  for (const amp::Promotion& promotion : found) promote(promotion);
  return !found.empty();
}

bool OverflowRecovery::start_recomputing() {
  if (!policy.model() || std::exchange(is_recomputing, true)) return false;
  set_recompute(*policy.model(), true);
  return true;
}

void OverflowRecovery::promote(const amp::Promotion& promotion) {
  if (std::ranges::count(promotions, promotion.kept, &amp::Promotion::kept) > 0) return;
  policy.keep_fp32(promotion.kept);
  promotions.push_back(promotion);
  if (options.on_promotion) options.on_promotion(promotion);
}

}  // namespace halfstep::detail
