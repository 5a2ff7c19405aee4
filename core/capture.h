// What changes while a thread's GPU work is being recorded as a graph, to be replayed for later steps.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "halfstep/core/device.h"
#include "halfstep/core/philox.h"

namespace halfstep::detail {

/// A graph freezes its kernels' arguments. These differ from step to step, so kernels read them from the device.
struct GraphInputs {
  Philox::Shift random;
  Philox::Shift probes;
  double lr = 0;
};

/// Their address on the device while this thread captures, and otherwise null.
const GraphInputs*& graph_inputs();

/// A program's own kernel is recorded only if it is launched on the capture's stream. So a capture in which the
/// program asks for a tensor's address, and never for that stream, is unfit.
void note_address_taken(Device device);
void note_stream_taken(Device device);

struct PoolBlocks;

/// A graph also freezes addresses, so the memory that it uses must serve nothing else for as long as it lives. Graphs
/// that run one after another, and leave no tensor behind, can share a pool.
class GraphPool {
 public:
  explicit GraphPool(Device device);
  GraphPool(const GraphPool&) = delete;
  GraphPool& operator=(const GraphPool&) = delete;
  ~GraphPool();

  /// While it is open, this thread's allocations on the device come from it.
  void open();
  /// It returns false if a replay would not repeat the work, and `why_unfit` then has the reason.
  bool close();
  std::string_view why_unfit() const;

 private:
  Device device_;
  std::unique_ptr<PoolBlocks> blocks_;
};

}  // namespace halfstep::detail
