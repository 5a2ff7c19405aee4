#include "halfstep/nn/lora.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/matmul.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/glob.h"
#include "halfstep/nn/lora_parts.h"
#include "halfstep/nn/module_state.h"

namespace halfstep {

using namespace detail;

std::map<std::string, ModuleTree*> detail::linear_layers(const nn::Module& model) {
  std::map<std::string, ModuleTree*> layers;
  std::set<const ModuleTree*> seen;
  for_each_module(*model.tree(), [&](const std::string& path, ModuleTree& module) {
    if (module.is_linear && seen.insert(&module).second) layers[path] = &module;
  });
  return layers;
}

void detail::attach_adapters(nn::Module& model, const std::map<std::string, ModuleTree::Adapter>& adapters,
                             const std::string& base_model) {
  require(!has_lora(model), "LoRA: the model has an adapter already. Call merge_lora first.");
  model.freeze();
  hold_frozen_weights_once(model);
  model.tree()->base_model = base_model;
  const auto layers = linear_layers(model);
  for (const auto& [path, adapter] : adapters) {
    ModuleTree& layer = *layers.at(path);
    layer.adapter = adapter;
    layer.parameters.emplace_back("lora_A.weight", counted_as(&MemoryUse::weights, adapter.a.set_requires_grad()));
    layer.parameters.emplace_back("lora_B.weight", counted_as(&MemoryUse::weights, adapter.b.set_requires_grad()));
  }
}

void nn::add_lora(Module& model, const LoraOptions& options) {
  const auto rank = static_cast<double>(options.rank);
  const double alpha = options.alpha.value_or(2 * rank);
  require_positive("add_lora", "rank", rank);
  require_positive("add_lora", "alpha", alpha);
  require(!options.targets.all.empty(), "add_lora: .targets is empty");
  const ContextGuard plain({.recording = false});
  const auto layers = linear_layers(model);
  require(!layers.empty(), "add_lora: the model has no Linear layer");

  std::set<std::string> chosen;
  for (const std::string& glob : options.targets.all) {
    std::vector<std::string> others;
    for (const auto& [path, layer] : layers) {
      const bool matches = glob_matches(glob, path) || glob_covers(glob, path) || glob_matches("*." + glob, path);
      matches ? void(chosen.insert(path)) : others.push_back(path);
    }
    if (others.size() == layers.size()) {
      fail("add_lora: '{}' matches no Linear layer. {}", glob, nearest_names(glob, others));
    }
  }

  std::map<std::string, ModuleTree::Adapter> adapters;
  for (const std::string& path : chosen) {
    const Tensor& weight = layers.at(path)->parameters[0].second;
    const TensorOptions like{widened(weight.dtype()), weight.device()};
    const double bound = 1 / std::sqrt(static_cast<double>(weight.size(1)));  // As a Linear's own.
    adapters[path] = {rand({options.rank, weight.size(1)}, like) * (2 * bound) - bound,
                      zeros({weight.size(0), options.rank}, like), alpha / rank};
  }
  attach_adapters(model, adapters, options.base_model);
}

bool nn::has_lora(const Module& model) {
  return std::ranges::any_of(linear_layers(model), [](const auto& named) { return named.second->adapter.has_value(); });
}

void nn::merge_lora(Module& model) {
  require(has_lora(model), "merge_lora: the model has no adapter");
  const ContextGuard plain({.recording = false});
  const auto layers = linear_layers(model);
  for (const auto& [path, layer] : layers) {
    require(!layer->adapter || layer->may_round_weight,
            "merge_lora: the weight of '{}' is tied to another layer's, which its adapter would then change too", path);
  }
  for (const auto& [path, layer] : layers) {
    const Tensor weight = layer->parameters[0].second;
    if (const std::optional<ModuleTree::Adapter>& adapter = layer->adapter) {
      replace_data(weight, contiguous(weight + adapter->scale * matmul(adapter->b, adapter->a)), {});
      layer->parameters.resize(layer->parameters.size() - 2);
      layer->adapter.reset();
    } else if (layer->may_round_weight && is_16_bit(weight.dtype())) {
      replace_data(weight, copy_of(weight, float32), {});
    }
    layer->may_round_weight = false;
  }
}

}  // namespace halfstep
