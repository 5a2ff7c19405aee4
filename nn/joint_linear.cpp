#include "halfstep/nn/joint_linear.h"

#include <algorithm>

#include "halfstep/amp/autocast/table_hook.h"
#include "halfstep/amp/module_tree.h"
#include "halfstep/autograd/dispatch/observer.h"
#include "halfstep/autograd/dispatch/op.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/matmul.h"
#include "halfstep/core/layout.h"

namespace halfstep::detail {
namespace {

/// Only then is joining free: it is the cast. In FP32 the weights and their gradients would each be held twice.
bool runs_in_16_bits(const nn::Linear& layer) {
  const TableHook* hook = TableHook::from(context().cast_hook.get());
  if (hook == nullptr || !hook->enabled || !is_16_bit(hook->low)) return false;
  if (hook->rule_for(Op::linear) != amp::Rule::low) return false;
  if (!hook->policy.keeps_any()) return true;
  const auto& siblings = context().scope->module->children;
  Context inside = context();
  const auto own = std::ranges::find(siblings, layer.tree(), [](const auto& named) { return named.second; });
  inside.scope = std::make_shared<ModuleScope>(
      ModuleScope{layer.tree(), join_names(module_path(), own->first), context().scope, context().scope->entered_at});
  const ContextGuard guard(inside);
  return hook->rule_for(Op::linear) == amp::Rule::low;
}

}  // namespace

// Inference reads each weight once for a few tokens, so to join them would cost as much as it saves.
std::vector<Tensor> call_together(const Tensor& x, const std::vector<const nn::Linear*>& layers) {
  const auto can_join = [&](const nn::Linear* layer) {
    const Tensor& weight = layer->weight;
    return weight.requires_grad() && !layer->bias.defined() && !layer->tree()->adapter &&
           !weight.impl().storage->is_exposed() && weight.dim() == 2 && x.size(-1) == weight.size(1) &&
           has_strides(weight, contiguous_strides(weight.shape())) && runs_in_16_bits(*layer);
  };
  const bool are_watched = observer() != nullptr && observer()->wants_layers_apart();
  const bool joins = context().recording && !are_watched && std::ranges::all_of(layers, can_join);
  std::vector<Tensor> each;
  for (const nn::Linear* layer : layers) each.push_back(joins ? layer->weight : (*layer)(x));
  return joins ? joint_linear(x, each) : each;
}

}  // namespace halfstep::detail
