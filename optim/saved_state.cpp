// An optimizer's state as named tensors. With NAME for the optimizer's name and I for a parameter's position:
//
//   steps, skips_in_a_row, lr, scaler.*     and, with a curvature, probe_scaler.* and probe_seed
//   NAME.I.shape, NAME.I.squared_norm       the parameter's, as checks
//   NAME.I.master                           the FP32 values behind a 16-bit parameter
//   NAME.I.state.*                          whatever the update keeps; *_8bit has the bytes of kernels::MomentBlock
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
    own[entry->first.substr(prefix.size())] = to(entry->second, parameter.device());
  }
  const bool was_lean = own.contains("mean_8bit") || own.contains("momentum_8bit");
  const bool is_lean = core.is_lean && is_worth_shrinking(parameter.shape(), parameter.dtype());
  require(is_lean ? !own.contains("mean") && !own.contains("momentum") : !was_lean,
          "load_state_dict: the state was saved {} .lean, and this {} must be so too", was_lean ? "with" : "without",
          core.options.name);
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
  return to(found->second, parameter.device());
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

StateDict OptimizerCore::live_state() const {
  const kernels::StepState& now = latest->get();
  StateDict state = {{"steps", number_to_save(now.steps)},
                     {"skips_in_a_row", number_to_save(now.skips_in_a_row)},
                     {"lr", number_to_save(options.lr)}};
  scaler.impl().save(state, "scaler.");
  if (curvature) {
    curvature->scaler.impl().save(state, "probe_scaler.");
    state["probe_seed"] = tensor(std::vector{static_cast<std::int64_t>(curvature->seed)}, {});
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const Slot& slot = slots[i];
    const Shape& shape = slot.parameter.shape();
    state[key_of(*this, i, "shape")] = tensor(std::span(shape.begin(), shape.end()), {slot.parameter.dim()});
    state[key_of(*this, i, "squared_norm")] = number_to_save(squared_norm(slot.parameter));
    if (slot.master.defined()) state[key_of(*this, i, "master")] = slot.master;
    for (const auto& [name, value] : slot.state) {
      state[key_of(*this, i, "state.") + name] = value;
    }
  }
  return state;
}

void OptimizerCore::adopt_state(const StateDict& state) {
  const ContextGuard plain({.recording = false});
  std::vector<StateDict> states;
  std::vector<Tensor> masters;
  std::vector<double> norms;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    states.push_back(parse_slot(*this, i, state));
    masters.push_back(parse_master(*this, i, state));
    const auto norm = state.find(key_of(*this, i, "squared_norm"));
    norms.push_back(norm != state.end() ? norm->second.item() : NAN);
  }
  require_saved_order(norms);
  require(!state.contains(key_of(*this, slots.size(), "shape")),
          "load_state_dict: the state is for more than {}'s {} parameters. Add the same groups first.", options.name,
          slots.size());
  const kernels::StepState counts{.steps = saved_number(state, "steps"),
                                  .skips_in_a_row = saved_number(state, "skips_in_a_row")};
  const double lr = saved_number(state, "lr");
  const kernels::ScalerState scaling = scaler.impl().parse(state, "scaler.");

  if (curvature) {
    const auto seed = state.find("probe_seed");
    require(seed != state.end() && seed->second.numel() == 1, "load_state_dict: the state has no number 'probe_seed'");
    Scaler& probe_scaler = curvature->scaler.impl();
    probe_scaler.write(probe_scaler.parse(state, "probe_scaler."));
    curvature->seed = seed->second.to_vector<std::int64_t>()[0];
  }
  for (std::size_t i = 0; i < slots.size(); ++i) {
    slots[i].state = std::move(states[i]);
    slots[i].master = masters[i];
    slots[i].rounded = {};
  }
  saved_norms = norms;
  scaler.impl().write(scaling);
  options.lr = lr;
  ++generation;
  step.write(counts);
  latest = std::make_shared<StepStatus>(step.read_later());
}

namespace {

StateDict copies_of(StateDict state) {
  for (auto& [name, tensor] : state) {
    if (tensor.defined()) tensor = copy_of(tensor, tensor.dtype());
  }
  return state;
}

}  // namespace

StateDict optim::Optimizer::state_dict() const { return copies_of(core_->live_state()); }
void optim::Optimizer::load_state_dict(const StateDict& state) { core_->adopt_state(copies_of(state)); }

}  // namespace halfstep
