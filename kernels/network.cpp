#include "halfstep/kernels/network.h"

#include <dlfcn.h>

#include <cstdlib>

#include "halfstep/core/check.h"
#include "halfstep/kernels/module.h"

namespace halfstep::kernels {
namespace {

Network* join_job(const char* variable, int size) {
  const auto path = find_module("libhalfstep_mpi.so");
  require(path.has_value(),
          "a launcher started {} processes ({} says so), but this build has no MPI, and each would train alone. "
          "Install Open MPI and build again, or start one process.",
          size, variable);
  // MPI loads components of its own, which need to see its symbols.
  void* module = dlopen(path->c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (module == nullptr) fail("an MPI library is missing ({}). Add its folder to LD_LIBRARY_PATH.", dlerror());
  const auto open = reinterpret_cast<Network* (*)()>(dlsym(module, network_symbol));
  require(open != nullptr, "libhalfstep_mpi.so is from another version of halfstep. Build again.");
  Network* network = open();
  require(network->size() == size,
          "a launcher started {} processes ({} says so), but MPI sees {}. Use the mpirun of the MPI that halfstep was "
          "built with, or srun --mpi=pmix.",
          size, variable, network->size());
  return network;
}

}  // namespace

// Open MPI's variable comes first, since its mpirun may itself run under Slurm.
Network* launched_network() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const char* value = std::getenv(variable);
    if (value == nullptr) continue;
    const auto size = static_cast<int>(std::strtol(value, nullptr, 10));
    return size > 1 ? join_job(variable, size) : nullptr;
  }
  return nullptr;
}

}  // namespace halfstep::kernels
