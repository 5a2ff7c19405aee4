// What changes while a thread's GPU work is being recorded as a graph, to be replayed for later steps.
#pragma once

#include <cstdint>
#include <memory>

#include "halfstep/core/device.h"
#include "halfstep/core/philox.h"

namespace halfstep::detail {

/// A graph freezes its kernels' arguments. These differ from step to step, so kernels read them from the device.
struct LateValues {
  Philox::Shift random;
  Philox::Shift probes;
  double lr = 0;
};

/// Their address on the device while this thread captures, and otherwise null.
const LateValues*& late_values();

struct PoolBlocks;

/// A graph also freezes addresses, so the memory that it uses must serve nothing else for as long as it lives. Graphs
/// that run one after another, and leave no tensor behind, can share a pool.
class GraphPool {
 public:
  explicit GraphPool(Device device);
  GraphPool(const GraphPool&) = delete;
  GraphPool& operator=(const GraphPool&) = delete;
  ~GraphPool();

  /// While it is open, the device's allocations come from it.
  void open();
  /// It returns false if one of those is still in use.
  bool close();

 private:
  Device device_;
  std::unique_ptr<PoolBlocks> blocks_;
};

}  // namespace halfstep::detail
