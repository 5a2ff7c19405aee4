// What the ranks of a job send each other. MPI and NCCL do the sending, from modules that one process never loads.
// Every rank must make the same calls in the same order.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "halfstep/core/device.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels {

/// For the memory of one device. Each call follows the work that has been launched there.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// Begins to replace FP32 or FP64 values by their sum over the ranks, who all get the same bits.
  virtual void start_sum(const Flat& values) = 0;
  /// Lends the messages a moment of this thread, without which they may stand still.
  virtual void advance() {}
  /// Only work that is launched after this may touch the values.
  virtual void finish_sums() = 0;

  /// From rank 0 to the others.
  virtual void broadcast(void* data, std::size_t bytes) = 0;
};

/// The job itself, and the collectives of the CPU.
class Network : public Collectives {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// The lowest rank on this machine.
  virtual int host() const = 0;

  /// Every rank's message, in their order. Sums may be running.
  virtual std::vector<std::string> gather(const std::string& message) = 0;
};

/// The MPI module's one exported symbol, a `Network* ()`.
inline constexpr const char* network_symbol = "halfstep_mpi_network";

/// Null unless a launcher started several processes. It throws if one did and they cannot reach each other.
Network* launched_network();

/// A new NCCL communicator, which lives until the process ends.
Collectives* connect(Network& network, Device gpu);

/// The same in each process that sees that GPU, whatever its index there.
std::string gpu_identity(Device gpu);

/// Leaves this process its part of the threads, unless their number has been chosen.
void share_cores(int processes);

}  // namespace halfstep::kernels
