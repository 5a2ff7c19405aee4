// Saving, loading, moving and averaging a module's tensors. Each prepares every new value before it writes the first.
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "halfstep/amp/master_weights.h"
#include "halfstep/amp/module_tree.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"
#include "halfstep/nn/module_state.h"

namespace halfstep::nn {
namespace {

using namespace detail;

bool differ(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && sum(logical_and(a != to(b, a.device()), logical_not(isnan(a)))).item() > 0;
}

struct LoadPlan {
  LoadResult result;
  /// One for each tensor that is given.
  std::vector<std::string> names;
};

LoadPlan plan_load(const StateDict& own, const StateDict& state, const LoadOptions& options) {
  const ContextGuard plain({.recording = false});
  LoadPlan plan;
  LoadResult& result = plan.result;
  std::string faults;
  std::unordered_map<const TensorImpl*, std::string> given_as;
  for (const auto& [name, value] : state) {
    const auto found = own.find(name);
    if (found == own.end()) result.unexpected.push_back(name);
    if (found == own.end() || !value.defined()) continue;
    const Tensor& tensor = found->second;
    const auto [first, is_first] = given_as.emplace(&tensor.impl(), name);
    if (value.shape() != tensor.shape()) {
      faults += fmt::format("\n  {} has shape {}, where the model has {}", name, value.shape(), tensor.shape());
    } else if (is_first) {
      plan.names.push_back(name);
    } else if (differ(value, state.at(first->second))) {
      faults +=
          fmt::format("\n  {} and {} differ, but the model ties them. Erase one from the state", first->second, name);
    }
  }
  for (const auto& [name, tensor] : own) {
    if (!given_as.contains(&tensor.impl())) result.missing.push_back(name);
  }
  if (options.strict) {
    for (const std::string& name : result.missing) faults += fmt::format("\n  {} is missing", name);
    for (const std::string& name : result.unexpected) faults += fmt::format("\n  {} is not in the model", name);
  }
  require(faults.empty(), "load_state_dict: the state does not fit the model, which is unchanged:{}", faults);
  return plan;
}

void convert(ModuleTree& tree, std::optional<Device> device, std::optional<DType> dtype) {
  require(is_floating(dtype.value_or(float32)), "Module::to: needs a floating dtype, got {}", dtype.value_or(float32));
  struct Move {
    Tensor tensor;
    Tensor data;
    Tensor gradient;
  };
  const ContextGuard plain({.recording = false});
  std::vector<Move> moves;
  std::unordered_set<const TensorImpl*> seen;
  const auto plan = [&](const Tensor& tensor, bool stays_wide) {
    DType new_dtype = tensor.dtype();
    if (dtype && is_floating(new_dtype)) new_dtype = stays_wide ? widened(*dtype) : *dtype;
    const Tensor data = cast(to(tensor, device.value_or(tensor.device())), new_dtype);
    if (data.is(tensor) || !seen.insert(&tensor.impl()).second) return;
    const Tensor gradient = tensor.grad();
    moves.push_back(
        {tensor, data, gradient.defined() ? cast(to(gradient, data.device()), widened(new_dtype)) : gradient});
  };
  for_each_module(tree, [&](const std::string& /*path*/, const ModuleTree& module) {
    for (const auto& [name, tensor] : module.parameters) plan(tensor, module.stays_wide);
    for (const auto& [name, tensor] : module.buffers) plan(tensor, module.stays_wide);
  });
  for (const Move& move : moves) replace_data(move.tensor, move.data, move.gradient);
}

}  // namespace

void Module::to(Device device) { convert(*tree_, device, std::nullopt); }
void Module::to(DType dtype) { convert(*tree_, std::nullopt, dtype); }
void Module::to(Device device, DType dtype) { convert(*tree_, device, dtype); }

StateDict Module::state_dict() const {
  StateDict state;
  for (const auto& [name, tensor] : live_state(*this)) state[name] = copy_of(tensor, tensor.dtype());
  return state;
}

LoadResult Module::load_state_dict(const StateDict& state, const LoadOptions& options) {
  const ContextGuard plain({.recording = false});
  const StateDict own = live_state(*this);
  const LoadPlan plan = plan_load(own, state, options);
  std::vector<Tensor> tensors;
  std::vector<Tensor> values;
  for (const std::string& name : plan.names) {
    tensors.push_back(detach(own.at(name)));
    values.push_back(halfstep::to(state.at(name), tensors.back().device()));
  }
  assign(tensors, values);
  return plan.result;
}

bool ema_update(Module& teacher, const Module& student, double decay) {
  require(decay >= 0 && decay <= 1, "ema_update: the decay must be from 0 to 1, got {}", decay);
  const ContextGuard plain({.recording = false});
  std::vector<Tensor> tensors;
  std::vector<Tensor> values;
  for (const auto named : {&Module::named_parameters, &Module::named_buffers}) {
    const NamedTensors olds = (teacher.*named)();
    const NamedTensors news = (student.*named)();
    require(olds.size() == news.size(), "ema_update: the models must be alike, got {} tensors and {}", olds.size(),
            news.size());
    for (std::size_t i = 0; i < olds.size(); ++i) {
      const auto& [name, old] = olds[i];
      require(name == news[i].first && old.shape() == news[i].second.shape(),
              "ema_update: the models must be alike, got {} of shape {} and {} of shape {}", name, old.shape(),
              news[i].first, news[i].second.shape());
      const Tensor fresh = to(news[i].second, old.device());
      const Tensor before = is_16_bit(old.dtype()) ? master_of(old, teacher.tree()->masters[name]) : old;
      tensors.push_back(old);
      values.push_back(is_floating(old.dtype()) ? before + (1 - decay) * (cast(fresh, before.dtype()) - before)
                                                : fresh);
      if (!is_16_bit(old.dtype())) continue;
      tensors.push_back(before);
      values.push_back(values.back());
    }
  }
  return all_finite(values) && assign(tensors, values);
}

}  // namespace halfstep::nn

namespace halfstep::detail {

StateDict live_state(const nn::Module& module) {
  StateDict state;
  for (const auto kind : {&ModuleTree::parameters, &ModuleTree::buffers}) {
    for (const auto& entry : collect(*module.tree(), kind)) state.insert(entry);
  }
  return state;
}

void require_state_fits(const StateDict& own, const StateDict& state) { nn::plan_load(own, state, {}); }

void adopt_state(nn::Module& module, StateDict state) {
  const ContextGuard plain({.recording = false});
  const StateDict own = live_state(module);
  for (const std::string& name : nn::plan_load(own, state, {}).names) {
    const Tensor& tensor = own.at(name);
    Tensor value = to(std::exchange(state[name], {}), tensor.device());
    const Shape strides = dense_strides(tensor);
    if (!value.is_sole_owner() || value.dtype() != tensor.dtype() || !has_strides(value, strides)) {
      value = copy_of(value, tensor.dtype(), strides);
    }
    replace_data(tensor, value, {});
  }
}

void hold_frozen_weights_once(nn::Module& module) {
  std::unordered_map<const TensorImpl*, int> names;
  for (const auto& [name, tensor] : live_state(module)) ++names[&tensor.impl()];
  for_each_module(*module.tree(), [&](const std::string& /*path*/, ModuleTree& layer) {
    layer.may_round_weight = layer.is_linear && names[&layer.parameters[0].second.impl()] == 1;
  });
}

}  // namespace halfstep::detail
