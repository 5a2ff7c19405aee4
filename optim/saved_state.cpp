// An optimizer's state as named tensors. With NAME for the optimizer's name and I for a parameter's position:
//
//   steps, skips_in_a_row, lr, scaler.*     and, for AdaHessian, probe_scaler.* and probe_seed
//   NAME.I.shape                            the parameter's, as a check
//   NAME.I.state.*                          whatever the update keeps
#include "halfstep/core/check.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::optim {
namespace {

using namespace detail;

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
    require(all_finite(entry->second), "load_state_dict: '{}' holds NaN or infinity", entry->first);
    own[entry->first.substr(prefix.size())] = copy_to_device(entry->second, parameter.device());
  }
  return own;
}

}  // namespace

StateDict Optimizer::state_dict() const {
  const kernels::StepState& step = core_->latest->get();
  StateDict state = {{"steps", number_to_save(step.steps)},
                     {"skips_in_a_row", number_to_save(step.skips_in_a_row)},
                     {"lr", number_to_save(core_->options.lr)}};
  core_->scaler.impl().save(state, "scaler.");
  if (const auto& curvature = core_->curvature) {
    curvature->scaler().impl().save(state, "probe_scaler.");
    state["probe_seed"] = tensor(std::vector{static_cast<std::int64_t>(curvature->seed())}, {});
  }
  for (std::size_t i = 0; i < core_->slots.size(); ++i) {
    const Slot& slot = core_->slots[i];
    const Shape& shape = slot.parameter.shape();
    state[key_of(*core_, i, "shape")] = tensor(std::span(shape.begin(), shape.end()), {slot.parameter.dim()});
    for (const auto& [name, value] : slot.state) {
      state[key_of(*core_, i, "state.") + name] = copy_of(value, value.dtype());
    }
  }
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  OptimizerCore& core = *core_;
  std::vector<StateDict> slots;
  for (std::size_t i = 0; i < core.slots.size(); ++i) slots.push_back(parse_slot(core, i, state));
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
    Scaler& probe_scaler = core.curvature->scaler().impl();
    probe_scaler.write(probe_scaler.parse(state, "probe_scaler."));
    core.curvature->set_seed(seed->second.to_vector<std::int64_t>()[0]);
  }
  for (std::size_t i = 0; i < slots.size(); ++i) core.slots[i].state = std::move(slots[i]);
  core.scaler.impl().write(scaler);
  core.options.lr = lr;
  ++core.generation;
  core.step.write(step);
  core.latest = std::make_shared<Verdict>(core.step.read_later());
}

}  // namespace halfstep::optim
