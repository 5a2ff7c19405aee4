// What LoRA's layers and its files share with each other, and with a run's folder.
#pragma once

#include <map>

#include "halfstep/amp/module_tree.h"
#include "halfstep/nn/lora.h"

namespace halfstep::detail {

inline constexpr const char* adapter_weights_name = "adapter_model.safetensors";
inline constexpr const char* adapter_config_name = "adapter_config.json";

/// By their paths. One that has several is there once.
std::map<std::string, ModuleTree*> linear_layers(const nn::Module& model);

/// Freezes the model, and gives the layers at these paths their adapters.
void attach_adapters(nn::Module& model, const std::map<std::string, ModuleTree::Adapter>& adapters,
                     const std::string& base_model);

inline bool is_adapter_name(const std::string& name) {
  return name.ends_with("lora_A.weight") || name.ends_with("lora_B.weight");
}

/// Those of a model's tensors that are adapters', under peft's names.
StateDict adapter_weights(const StateDict& state);

/// The files beside those, by their names.
std::map<std::string, std::string> adapter_files(const nn::Module& model);

}  // namespace halfstep::detail
