// What the CUDA module offers. It is loaded only on a machine with a driver.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "halfstep/kernels/backend.h"
#include "halfstep/kernels/comm/network.h"

namespace halfstep::kernels {

/// What the module needs of the library.
struct Host {
  /// Takes a workspace from the device's caching allocator, through which all kernels and libraries share them.
  std::function<std::shared_ptr<void>(std::size_t bytes)> scratch;
  bool (*is_deterministic)();
};

struct Plugin {
  /// At least 1; otherwise it throws the reason.
  int (*count_devices)();
  Backend* (*create)(int index, Host host);
  std::string (*identify)(int index);
  Collectives* (*connect)(Backend& backend, Network& network);
  std::vector<std::string> (*slow_plans)(Backend& backend);
};

/// The name of the module's one exported symbol, a `Plugin`.
inline constexpr const char* plugin_symbol = "halfstep_cuda_plugin";

/// A line for each 16-bit convolution that has run on a GPU without its tensor cores.
std::vector<std::string> slow_plans(Device device);

}  // namespace halfstep::kernels
