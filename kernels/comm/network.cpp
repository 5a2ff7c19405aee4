#include "halfstep/kernels/comm/network.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "halfstep/core/check.h"
#include "halfstep/kernels/module.h"

namespace halfstep::kernels {
namespace {

struct Launcher {
  /// A variable that it sets, and the one that holds the number of processes, if it has one.
  const char* sign;
  const char* size;
};

// Those that may themselves run under Slurm come before it, and what srun may set too comes after.
constexpr std::array<Launcher, 8> launchers = {{
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_SIZE", "PMI_SIZE"},
    {"MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"},
    {"PRTE_LAUNCHED", nullptr},
    {"TORCHELASTIC_RUN_ID", "WORLD_SIZE"},
    {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS"},
    {"PMIX_RANK", nullptr},
    {"PMI_RANK", nullptr},
}};

/// It is 0 if the variable is not set.
int number_in(const char* variable) {
  const char* value = variable != nullptr ? std::getenv(variable) : nullptr;
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : 0;
}

Network* open_network(const std::string& started) {
  const auto path = find_module("libhalfstep_mpi.so");
  require(path.has_value(),
          "{}, but this build has no MPI, and each would train alone. Install Open MPI and build again, or start one "
          "process, with no launcher.",
          started);
  // MPI loads components of its own, which need to see its symbols.
  void* module = dlopen(path->c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (module == nullptr) fail("an MPI library is missing ({}). Add its folder to LD_LIBRARY_PATH.", dlerror());
  const auto open = reinterpret_cast<Network* (*)()>(dlsym(module, network_symbol));
  require(open != nullptr, "libhalfstep_mpi.so is from another version of halfstep. Build again.");
  return open();
}

// An MPI that does not understand the launcher makes each process a job of one.
Network* join_job(const Launcher& launcher) {
  const int size = number_in(launcher.size);
  if (size == 1) return nullptr;
  const int least_size = 1 + std::max(number_in("PMIX_RANK"), number_in("PMI_RANK"));
  const std::string started =
      fmt::format("a launcher started {} processes ({} says so)",
                  size > 0 ? std::to_string(size) : fmt::format("{} or more", least_size), launcher.sign);
  Network* network = open_network(started);
  require(size > 0 ? network->size() == size : network->size() >= least_size,
          "{}, but MPI sees {}. Use the mpirun of the MPI that halfstep was built with, or srun --mpi=pmix.", started,
          network->size());
  return network->size() > 1 ? network : nullptr;
}

}  // namespace

Network* launched_network() {
  for (const Launcher& launcher : launchers) {
    if (std::getenv(launcher.sign) != nullptr) return join_job(launcher);
  }
  return nullptr;
}

}  // namespace halfstep::kernels
