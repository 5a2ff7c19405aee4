// Finds the back end for each device.
#include <dlfcn.h>

#include <atomic>
#include <map>
#include <mutex>

#include "halfstep/core/check.h"
#include "halfstep/core/storage.h"
#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/module.h"
#include "halfstep/kernels/plugin.h"

namespace halfstep {
namespace {

std::atomic<bool> is_deterministic = false;

struct Gpus {
  Gpus() {
    try {
      // Asking for the driver first spares other machines the time and memory that loading cuBLAS takes.
      require(kernels::has_gpu_driver(), "no NVIDIA driver is installed (libcuda.so.1 is missing)");
      const auto path = kernels::find_module("libhalfstep_cuda.so");
      require(path.has_value(),
              "this build has no CUDA back end. Install the CUDA Toolkit and cuDNN 9, then build again (./run build)");
      void* module = dlopen(path->c_str(), RTLD_NOW);
      if (module == nullptr) fail("a CUDA library is missing ({}). Add its folder to LD_LIBRARY_PATH", dlerror());
      plugin = static_cast<const kernels::Plugin*>(dlsym(module, kernels::plugin_symbol));
      require(plugin != nullptr, "libhalfstep_cuda.so is from another version of halfstep. Build again");
      count = plugin->count_devices();
    } catch (const Error& error) {
      why_none = error.what();
    }
  }

  const kernels::Plugin* plugin = nullptr;
  int count = 0;
  std::string why_none;
};

const Gpus& gpus() {
  static const auto* const found = new Gpus;
  return *found;
}

}  // namespace

// Like the allocators, back ends are never destroyed.
kernels::Backend& kernels::backend(Device device) {
  static auto* const cpu = new cpu::CpuBackend;
  if (device.is_cpu()) return *cpu;
  static auto* const created = new std::map<int, Backend*>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Backend*& gpu = (*created)[device.index()];
  if (gpu == nullptr) {
    const auto scratch = [device](std::size_t bytes) {
      const auto storage = std::make_shared<detail::Storage>(device, bytes);
      return std::shared_ptr<void>(storage, storage->data());
    };
    gpu = gpus().plugin->create(device.index(), {scratch, [] { return is_deterministic.load(); }});
  }
  return *gpu;
}

bool kernels::has_gpu_driver() { return dlopen("libcuda.so.1", RTLD_LAZY) != nullptr; }
std::string kernels::why_no_gpu() { return gpus().why_none; }
std::string kernels::gpu_identity(Device gpu) { return gpus().plugin->identify(gpu.index()); }

kernels::Collectives* kernels::connect(Network& network, Device gpu) {
  return gpus().plugin->connect(backend(gpu), network);
}

std::vector<std::string> kernels::slow_plans(Device device) {
  return device.is_cpu() ? std::vector<std::string>() : gpus().plugin->slow_plans(backend(device));
}

detail::Driver& detail::driver(Device device) { return kernels::backend(device); }

Device Device::cuda(int index) {
  require(gpus().count > 0, "cuda:{} cannot be used: {}. Use the CPU.", index, gpus().why_none);
  require(index >= 0 && index < gpus().count, "cuda:{} does not exist. This machine's GPUs are cuda:0 to cuda:{}.",
          index, gpus().count - 1);
  return Device(index);
}

Device Device::best() { return gpus().count > 0 ? cuda() : cpu(); }

std::vector<Device> Device::all() {
  std::vector<Device> devices = {cpu()};
  for (int index = 0; index < gpus().count; ++index) devices.push_back(cuda(index));
  return devices;
}

bool Device::is_native(DType dtype) const { return !is_16_bit(dtype) || kernels::backend(*this).is_native(dtype); }

void set_deterministic(bool on) { is_deterministic = on; }

void synchronize(Device device) { kernels::backend(device).wait(); }

}  // namespace halfstep
