#pragma once

#include <functional>
#include <string>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// Writes a safetensors file, whole or not at all. Tensors may be on any device and have any strides.
void save(const std::string& path, const StateDict& state);

/// Reads a safetensors file onto the CPU, with narrower integers as int64. One that `save` wrote has a checksum, so any
/// damage to it is an error.
StateDict load(const std::string& path);

namespace detail {

using TensorReader = std::function<void(const std::string& name, Tensor tensor)>;

/// The same a tensor at a time, so that only those which `take` keeps use memory. Damage shows only after the last.
void load_each(const std::string& path, const TensorReader& take);

}  // namespace detail

}  // namespace halfstep
