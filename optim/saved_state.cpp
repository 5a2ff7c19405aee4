// An optimizer's state as named tensors. With NAME for the optimizer's name and I for a parameter's position:
//
//   steps, skips_in_a_row, lr, scaler.*     and, with a curvature, probe_scaler.* and probe_seed
//   NAME.I.shape, NAME.I.squared_norm       the parameter's, as checks
//   NAME.I.master                           the FP32 values behind a 16-bit parameter
//   NAME.I.state.*                          whatever the update keeps
#include <cmath>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep {
namespace {

using namespace detail;

double squared_norm(const Tensor& tensor) { return sum_of_squares({&tensor, 1}, tensor.device()).item(); }

/// In format 1, a gradient whose square overflowed left that element's moments spoiled for good. They start again.
void restart_overflowed_moments(StateDict& own) {
  if (!own.contains("mean_square") || !own.contains("mean") || all_finite(own["mean_square"])) return;
  const ContextGuard plain({.recording = false});
  const Tensor overflowed = own["mean_square"] == INFINITY;
  own["mean_square"] = where(overflowed, 0, own["mean_square"]);
  if (own["mean"].shape() == overflowed.shape()) own["mean"] = where(overflowed, 0, own["mean"]);
}

std::string key_of(const OptimizerCore& core, std::size_t slot, const char* part) {
  return fmt::format("{}.{}.{}", core.options.name, slot, part);
}

StateDict parse_slot(const OptimizerCore& core, std::size_t index, const StateDict& state) {
  const Tensor& parameter = core.slots[index].parameter;
  const auto shape = state.find(key_of(core, index, "shape"));
  require(shape != state.end(),
          "load_state_dict: the state has no '{}'. Is it from another optimizer, or for fewer than {} parameters?",
          key_of(core, index, "shape"), core.slots.size());
  const Shape saved_shape = shape->second.to_vector<std::int64_t>();
  require(saved_shape == parameter.shape(),
          "load_state_dict: {}'s parameter {} has shape {}, but the state is for shape {}", core.options.name, index,
          parameter.shape(), saved_shape);

  StateDict own;
  const std::string prefix = key_of(core, index, "state.");
  for (auto entry = state.lower_bound(prefix); entry != state.end() && entry->first.starts_with(prefix); ++entry) {
    own[entry->first.substr(prefix.size())] = copy_to_device(entry->second, parameter.device());
  }
  restart_overflowed_moments(own);
  for (const auto& [name, tensor] : own) {
    require(all_finite(tensor), "load_state_dict: '{}{}' holds NaN or infinity", prefix, name);
  }
  return own;
}

Tensor parse_master(const OptimizerCore& core, std::size_t index, const StateDict& state) {
  const Tensor& parameter = core.slots[index].parameter;
  const auto found = state.find(key_of(core, index, "master"));
  if (found == state.end()) return {};
  require(found->second.shape() == parameter.shape() && found->second.dtype() == float32,
          "load_state_dict: '{}' must be float32 of shape {}", found->first, parameter.shape());
  return copy_to_device(found->second, parameter.device());
}

}  // namespace

// The weights may be other ones than were saved. Only when a parameter has lost its own norm, and has that of another
// which has lost its own too, is the order known to be wrong.
void detail::OptimizerCore::require_saved_order(const std::vector<double>& saved) const {
  const auto agree = [](double a, double b) { return std::abs(a - b) <= 1e-12 * b; };
  std::vector<std::pair<std::size_t, double>> changed;
  for (std::size_t i = 0; i < saved.size(); ++i) {
    if (const double now = squared_norm(slots[i].parameter); !agree(now, saved[i])) changed.emplace_back(i, now);
  }
  for (const auto& [i, now] : changed) {
    for (const auto& [j, other] : changed) {
      require(now == 0 || !agree(now, saved[j]) || slots[i].parameter.shape() != slots[j].parameter.shape(),
              "load_state_dict: {}'s parameter {} was parameter {} when the state was saved, so it would get another's "
              "state. Give the optimizer its parameters and groups in the same order as then.",
              options.name, i, j);
    }
  }
}

namespace optim {

StateDict Optimizer::state_dict() const {
  const kernels::StepState& step = core_->latest->get();
  StateDict state = {{"steps", number_to_save(step.steps)},
                     {"skips_in_a_row", number_to_save(step.skips_in_a_row)},
                     {"lr", number_to_save(core_->options.lr)}};
  core_->scaler.impl().save(state, "scaler.");
  if (const auto& curvature = core_->curvature) {
    curvature->scaler.impl().save(state, "probe_scaler.");
    state["probe_seed"] = tensor(std::vector{static_cast<std::int64_t>(curvature->seed)}, {});
  }
  for (std::size_t i = 0; i < core_->slots.size(); ++i) {
    const Slot& slot = core_->slots[i];
    const Shape& shape = slot.parameter.shape();
    state[key_of(*core_, i, "shape")] = tensor(std::span(shape.begin(), shape.end()), {slot.parameter.dim()});
    state[key_of(*core_, i, "squared_norm")] = number_to_save(squared_norm(slot.parameter));
    if (slot.master.defined()) state[key_of(*core_, i, "master")] = copy_of(slot.master, float32);
    for (const auto& [name, value] : slot.state) {
      state[key_of(*core_, i, "state.") + name] = copy_of(value, value.dtype());
    }
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  OptimizerCore& core = *core_;
  std::vector<StateDict> slots;
  std::vector<Tensor> masters;
  std::vector<double> norms;
  for (std::size_t i = 0; i < core.slots.size(); ++i) {
    slots.push_back(parse_slot(core, i, state));
    masters.push_back(parse_master(core, i, state));
    const auto norm = state.find(key_of(core, i, "squared_norm"));
    norms.push_back(norm != state.end() ? norm->second.item() : NAN);
  }
  core.require_saved_order(norms);
  require(!state.contains(key_of(core, slots.size(), "shape")),
          "load_state_dict: the state is for more than {}'s {} parameters. Add the same groups first.",
          core.options.name, slots.size());
  const kernels::StepState step{.steps = saved_number(state, "steps"),
                                .skips_in_a_row = saved_number(state, "skips_in_a_row")};
  const double lr = saved_number(state, "lr");
  const kernels::ScalerState scaler = core.scaler.impl().parse(state, "scaler.");

  if (core.curvature) {
    const auto seed = state.find("probe_seed");
    require(seed != state.end() && seed->second.numel() == 1, "load_state_dict: the state has no number 'probe_seed'");
    Scaler& probe_scaler = core.curvature->scaler.impl();
    probe_scaler.write(probe_scaler.parse(state, "probe_scaler."));
    core.curvature->seed = seed->second.to_vector<std::int64_t>()[0];
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    core.slots[i].state = std::move(slots[i]);
    core.slots[i].master = masters[i];
    core.slots[i].rounded = {};
  }
  core.saved_norms = norms;
  core.scaler.impl().write(scaler);
  core.options.lr = lr;
  ++core.generation;
  core.step.write(step);
  core.latest = std::make_shared<StepStatus>(core.step.read_later());
}

}  // namespace optim
}  // namespace halfstep
