// A module's tensors without the copies that `state_dict` and `load_state_dict` make, for models that fill the memory.
#pragma once

#include "halfstep/nn/module.h"

namespace halfstep::detail {

/// The parameters and buffers themselves.
StateDict live_state(const nn::Module& module);

/// Throws as `load_state_dict` would if `state` were loaded into these tensors.
void require_state_fits(const StateDict& own, const StateDict& state);

/// A strict `load_state_dict` that makes each of the state's tensors the module's own, where it can.
void adopt_state(nn::Module& module, StateDict state);

/// Lets each Linear whose weight is frozen, and tied to no other, round it to the 16 bits that it is first used in.
void hold_frozen_weights_once(nn::Module& module);

}  // namespace halfstep::detail
