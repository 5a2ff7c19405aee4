// From the flags that save memory, and the one that limits it, to the library.
#pragma once

#include "halfstep/apps/cli/commands.h"

namespace halfstep::app {

/// As --lora asks, if it does.
void add_lora(const LoraFlags& flags, nn::Module& model, const std::string& base_model = "");

/// Applies --memory-limit, once the model and the data are loaded. It refuses a limit, or a device, that no batch would
/// fit. The model is trained unless it is in eval mode.
void limit_memory(const Flags& flags, const nn::Module& model, Device device);

/// For inference. Each frozen matrix then takes 16 bits in place of 32, and not beside them.
void hold_weights_once(nn::Module& model);

}  // namespace halfstep::app
