#include "halfstep/optim/distributed/gradient_reducer.h"

#include <algorithm>
#include <array>
#include <bit>

#include "halfstep/core/check.h"
#include "halfstep/optim/distributed/process_group.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::detail {
namespace {

Node& leaf_of(const Slot& slot) { return *slot.parameter.impl().edge.node; }

/// The latest parameters first, since a backward pass tends to finish them in that order.
std::vector<Slot*> trained_slots(OptimizerCore& core) {
  std::vector<Slot*> slots;
  for (Slot& slot : core.slots) {
    if (slot.parameter.requires_grad()) slots.push_back(&slot);
  }
  std::ranges::sort(slots, std::greater(), [](const Slot* slot) { return leaf_of(*slot).order; });
  return slots;
}

using ScalerNote = std::array<double, sizeof(kernels::ScalerState) / sizeof(double)>;

ScalerNote note_of(const amp::GradScaler& scaler) { return std::bit_cast<ScalerNote>(scaler.impl().read()); }

/// As if one process had made all the ranks' passes: the lowest scale, and the worst failure.
void merge_scaler(const amp::GradScaler& scaler, const std::vector<Json>& notes, const char* key) {
  const auto state_in = [&](const Json& note) {
    return std::bit_cast<kernels::ScalerState>(note[key].get<ScalerNote>());
  };
  kernels::ScalerState all = state_in(notes[0]);
  for (const Json& note : notes) {
    const kernels::ScalerState one = state_in(note);
    all = {.scale = std::min(all.scale, one.scale),
           .op_scale = std::min(all.op_scale, one.op_scale),
           .lift_limit = std::min(all.lift_limit, one.lift_limit),
           .clean_steps = std::min(all.clean_steps, one.clean_steps),
           .scaled_passes = std::max(all.scaled_passes, one.scaled_passes),
           .backed_off = std::max(all.backed_off, one.backed_off),
           .failure = std::max(all.failure, one.failure),
           .step_failure = std::max(all.step_failure, one.step_failure),
           .last_scale = std::min(all.last_scale, one.last_scale)};
  }
  scaler.impl().write(all);
}

}  // namespace

GradientReducer::GradientReducer(const optim::World& world, OptimizerCore& core) : world_(world), core_(core) {
  std::vector<std::ptrdiff_t> order;
  for (const Slot* slot : trained_slots(core)) order.push_back(slot - core.slots.data());
  require_alike(world, {{"the optimizer", core.options.name},
                        {"its lr", core.options.lr},
                        {"its weight_decay", core.options.weight_decay},
                        {"its max_grad_norm", core.options.max_grad_norm},
                        {"its steps so far", core.latest->get().steps},
                        {"the trainable parameters, from the last that was made", order}});
  std::vector<Tensor> parameters;
  for (const Slot& slot : core.slots) parameters.push_back(slot.parameter);
  world.broadcast(parameters);
  // With the same probes everywhere, the mean of z * Hz is the estimate for the whole batch.
  if (core.curvature) core.curvature->seed = gather_json(world, core.curvature->seed)[0];
}

void GradientReducer::begin() {
  require(!gradients_, "{}: a backward pass failed while the ranks were averaging, so they cannot go on together",
          core_.options.name);
  trained_ = trained_slots(core_);
  require(!trained_.empty(), "{}: all of its {} parameters are frozen", core_.options.name, core_.slots.size());
  index_.clear();
  std::vector<Tensor> parameters;
  for (const Slot* slot : trained_) {
    index_[&leaf_of(*slot)] = parameters.size();
    parameters.push_back(slot->parameter);
  }
  gradients_.emplace(world_, parameters);
}

void GradientReducer::offer(const Node& leaf, const Tensor& gradient, const Tensor& inverse) {
  const auto found = index_.find(&leaf);
  if (found == index_.end()) return;
  if (const Tensor& place = gradients_->place(found->second); gradient.defined()) {
    const Tensor factor = to(inverse, place.device());
    map_into(place, kernels::formula::Mul(), place.dtype(),
             std::array{view_of(gradient), view_of(factor, place.shape())});
  }
  add_accumulated(found->second);
}

void GradientReducer::add_accumulated(std::size_t index) {
  const Tensor& so_far = leaf_of(*trained_[index]).grad;
  if (so_far.defined()) add_into(gradients_->place(index), so_far);
  gradients_->mark_filled(index);
}

void GradientReducer::average(bool were_offered) {
  if (!were_offered) {
    begin();
    for (std::size_t i = 0; i < trained_.size(); ++i) add_accumulated(i);
  }
  const Agreement agreement = agree();
  gradients_->finish();
  if (core_.curvature) average_curvatures(agreement.has_curvature);
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    Node& leaf = leaf_of(*trained_[i]);
    if (!leaf.grad.defined()) trained_[i]->own_passes = leaf.passes;
    if (agreement.has_gradient[i]) leaf.grad = gradients_->place(i);
  }
  gradients_.reset();
  averaged_passes_ = count_passes();
}

// The generators move on together too, so that the ranks shuffle alike, and one checkpoint serves them all.
GradientReducer::Agreement GradientReducer::agree() {
  Json own = {{"offset", rng_state().offset}, {"gradients", Json::array()}, {"curvatures", Json::array()}};
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    if (!leaf_of(*trained_[i]).grad.defined()) continue;
    own["gradients"].push_back(i);
    if (trained_[i]->curvature.defined()) own["curvatures"].push_back(i);
  }
  own["scaler"] = note_of(core_.pass_scaler);
  if (core_.curvature) own["probe_scaler"] = note_of(core_.curvature->scaler);

  std::vector<Json> notes = gather_json(world_, own);
  Agreement agreement{std::vector<bool>(trained_.size()), std::vector<bool>(trained_.size())};
  for (const Json& note : notes) {
    set_rng_state({rng_state().seed, std::max<std::uint64_t>(rng_state().offset, note["offset"])});
    for (const std::size_t i : note["gradients"]) agreement.has_gradient[i] = true;
    for (const std::size_t i : note["curvatures"]) agreement.has_curvature[i] = true;
  }
  std::erase_if(notes, [](const Json& note) { return note["gradients"].empty(); });
  if (notes.empty()) return agreement;
  merge_scaler(core_.pass_scaler, notes, "scaler");
  if (core_.curvature) merge_scaler(core_.curvature->scaler, notes, "probe_scaler");
  return agreement;
}

void GradientReducer::average_curvatures(const std::vector<bool>& present) {
  std::vector<Slot*> slots;
  std::vector<Tensor> parameters;
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    if (!leaf_of(*trained_[i]).grad.defined()) trained_[i]->curvature = {};
    if (present[i]) parameters.push_back(slots.emplace_back(trained_[i])->parameter);
  }
  if (slots.empty()) return;
  Buckets means(world_, parameters);
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (slots[i]->curvature.defined()) copy_into(means.place(i), slots[i]->curvature);
    slots[i]->curvature = means.place(i);
    means.mark_filled(i);
  }
  means.finish();
}

std::int64_t GradientReducer::count_passes() const {
  std::int64_t passes = 0;
  for (const Slot& slot : core_.slots) passes += slot.parameter.requires_grad() ? leaf_of(slot).passes : 0;
  return passes;
}

}  // namespace halfstep::detail
