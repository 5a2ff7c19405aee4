#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "halfstep/core/dtype.h"

namespace halfstep {

/// Where a tensor lives: the CPU, which is the default, or one GPU.
class Device {
 public:
  constexpr Device() = default;

  static constexpr Device cpu() { return {}; }
  /// Throws, with the reason, if that GPU cannot be used.
  static Device cuda(int index = 0);
  /// The first GPU if one can be used, and otherwise the CPU.
  static Device best();
  /// The CPU, then every usable GPU.
  static std::vector<Device> all();

  constexpr bool is_cpu() const { return gpu_ < 0; }
  constexpr bool is_cuda() const { return gpu_ >= 0; }
  constexpr int index() const { return is_cpu() ? 0 : gpu_; }

  /// Whether the hardware multiplies `dtype` itself. Every dtype works everywhere, if need be through FP32.
  bool is_native(DType dtype) const;

  friend constexpr bool operator==(Device, Device) = default;

 private:
  constexpr explicit Device(int gpu) : gpu_(gpu) {}

  int gpu_ = -1;
};

inline std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : "cuda:" + std::to_string(device.index());
}
std::ostream& operator<<(std::ostream& out, Device device);

/// Waits until `device` has finished all the work given to it.
void synchronize(Device device);

/// By default a GPU times a few of its libraries' plans for each large shape, and keeps the fastest. That choice, and
/// with it the last bits of a result, may differ from run to run. With this on, it takes the first.
void set_deterministic(bool on = true);

/// Threads for CPU kernels. The default is OpenMP's: every core, or OMP_NUM_THREADS.
void set_num_threads(int count);
int num_threads();

}  // namespace halfstep
