#pragma once

#include "halfstep/apps/t5/translator.h"

namespace halfstep::app {

/// Makes the model what `t5 train` is to train. With --lora that is an adapter: a new one, or the one that it was
/// loaded with. Without, such an adapter is merged, and all the weights are trained.
void prepare_adapter(const Flags& flags, nn::T5& model);

}  // namespace halfstep::app
