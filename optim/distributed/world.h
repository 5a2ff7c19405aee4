#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep {

namespace detail {
struct ProcessGroup;
}

namespace optim {

/// One rank's share of a batch. The shares of all ranks cover it once.
struct Part {
  std::int64_t start = 0;
  /// It is 0 for some ranks if there are more of them than examples.
  std::int64_t length = 0;
  /// With this as its `.weight`, the ranks' mean loss is the whole batch's.
  double weight = 1;
};

/// The processes that train one model together. One that is constructed is this process alone.
///
/// Every rank must call `gather`, `sum` and `broadcast` in the same order, and from one thread at a time. Calls of two
/// kinds that meet, or that overlap, throw. A rank that exits with a failing status ends them all.
class World {
 public:
  /// The processes that mpirun or srun started; without a launcher, this one alone. It shares a machine's cores among
  /// its ranks, unless the number of threads has been chosen, and gives each rank dropout masks of its own.
  static World join();

  int rank() const;
  int size() const;

  /// A GPU that no other rank has, or the CPU where there is none. It throws if there are too few.
  Device device() const;

  Part part_of(std::int64_t count) const;

  /// Every rank's message, in their order.
  std::vector<std::string> gather(const std::string& message) const;
  double sum(double value) const;
  /// Throws on every rank, with a line for each name whose value on another rank is not rank 0's.
  void require_alike(const std::map<std::string, std::string>& values) const;
  /// Overwrites parameters or buffers with rank 0's.
  void broadcast(const std::vector<Tensor>& tensors) const;

  /// For the library's own use. It is null for a process alone.
  detail::ProcessGroup* group() const { return group_; }

 private:
  detail::ProcessGroup* group_ = nullptr;
};

}  // namespace optim
}  // namespace halfstep
