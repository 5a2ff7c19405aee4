#include "halfstep/amp/mixed_precision.h"

#include <algorithm>

#include "halfstep/amp/autocast/table_hook.h"
#include "halfstep/amp/overflow/recovery.h"
#include "halfstep/amp/scaling/scaler.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/json.h"

namespace halfstep::amp {

MixedPrecision::MixedPrecision(const Policy& policy, const MixedPrecisionOptions& options,
                               std::vector<std::string> modules, std::vector<std::pair<std::string, Tensor>> parameters)
    : impl_(std::make_shared<detail::OverflowRecovery>(policy, options, std::move(modules), std::move(parameters))) {}

const Policy& MixedPrecision::policy() const { return impl_->policy; }
DType MixedPrecision::dtype() const { return impl_->options.dtype; }
const GradScaler& MixedPrecision::scaler() const { return impl_->scaler; }
const std::vector<Promotion>& MixedPrecision::promotions() const { return impl_->promotions; }

bool MixedPrecision::is_recomputing() const { return impl_->is_recomputing; }

void MixedPrecision::run_checked(const std::function<Tensor()>& work) const {
  const detail::StepWork again{detail::Snapshot(), {}, [&](std::size_t /*only*/) { return work(); }};
  for (bool may_recover = true;; may_recover = false) {
    detail::DeferredEffects side_effects;
    std::exception_ptr failure;
    bool is_suspect = true;
    try {
      const Autocast guard = autocast();
      detail::OverflowWatch watch;
      if (!detail::is_sound(work())) throw NotFinite("run: the result is not finite, but is when it is run again");
      is_suspect = watch.saw_any();
      detail::TableHook::from(detail::context().cast_hook.get())->require_followed(/*all_ran=*/false);
    } catch (const NotFinite&) {
      failure = std::current_exception();
    }
    if (!is_suspect || !may_recover || !impl_->recover(again)) {
      if (failure) std::rethrow_exception(failure);
      return side_effects.run();
    }
    set_rng_state(again.start.rng);
  }
}

Trace MixedPrecision::trace(const std::function<Tensor()>& loss_of) const {
  const Autocast guard = autocast();
  return amp::trace(loss_of, {.loss_scale = scaler().loss_scale()});
}

StateDict MixedPrecision::state_dict() const {
  detail::Json list = detail::Json::array();
  for (const Promotion& promotion : promotions()) list.push_back({promotion.kept, promotion.reason});
  StateDict state = {{"promotions", detail::json_to_tensor(list)}};
  if (impl_->first_loss) {
    state.insert({{"first_loss", detail::number_to_save(*impl_->first_loss)},
                  {"first_norms", impl_->first_norms},
                  {"last_loss", detail::number_to_save(impl_->last_loss)}});
  }
  if (is_recomputing()) state["recompute"] = detail::number_to_save(1);
  if (impl_->good_scale) state["good_scale"] = detail::number_to_save(*impl_->good_scale);
  return state;
}

void MixedPrecision::load_state_dict(const StateDict& state) const {
  require(state.contains("promotions"),
          "load_state_dict: the state has no 'promotions'. Is it from another kind of object?");
  Policy policy = impl_->policy;
  std::vector<Promotion> promotions;
  for (const detail::Json& entry : detail::json_from_tensor(state.at("promotions"))) {
    require(entry.is_array() && entry.size() == 2 && entry[0].is_string() && entry[1].is_string(),
            "load_state_dict: 'promotions' is damaged");
    promotions.push_back({entry[0], entry[1]});
    policy.keep_fp32(promotions.back().kept);
  }
  impl_->check_fits(policy, state.contains("first_norms") ? state.at("first_norms") : Tensor());
  impl_->policy = policy;
  impl_->promotions = promotions;
  if (state.contains("first_loss") && state.contains("first_norms") && state.contains("last_loss")) {
    impl_->first_loss = state.at("first_loss").item();
    impl_->first_norms = state.at("first_norms");
    impl_->last_loss = state.at("last_loss").item();
  }
  if (state.contains("recompute")) impl_->start_recomputing();
  if (state.contains("good_scale")) impl_->good_scale = state.at("good_scale").item();
}

}  // namespace halfstep::amp
