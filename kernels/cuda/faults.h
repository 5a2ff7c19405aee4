// A kernel meets a bad label long after its op has returned. The error must reach the thread that launched the op, and
// not one that trains another model, so each thread and each graph has a Fault of its own.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "halfstep/kernels/cuda/runtime.h"
#include "halfstep/kernels/shared/fault.h"

namespace halfstep::kernels::cuda {

class Faults {
 public:
  /// The Fault is in host memory that kernels can write, so looking at it costs no copy.
  struct Slot {
    Fault* on_host = nullptr;
    Fault* on_device = nullptr;
    std::atomic<std::thread::id> launcher;
  };

  /// A slot that nobody else holds, with this thread as its launcher.
  std::shared_ptr<Slot> take();
  const Slot& of_this_thread();

  /// Throws what `launcher`'s kernels on `stream` have noted so far, or those of a thread or graph that is gone.
  void raise(std::thread::id launcher, cudaStream_t stream);

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<Slot>> slots_;
};

}  // namespace halfstep::kernels::cuda
