// The CUDA runtime's errors and resources, in C++.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>

#include "halfstep/core/error.h"

namespace halfstep::kernels::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) throw Error(std::string("CUDA failed ") + doing + ": " + cudaGetErrorString(status));
}

/// Whether this process has a context on that GPU.
bool is_in_use(int index) noexcept;

/// Makes a GPU the thread's current one for a while. Every call to CUDA needs one of these: a new thread starts on
/// GPU 0, and any call would open a context there. For the same reason it returns only to a GPU that is in use, as one
/// is that a program which embeds us has chosen.
class OnDevice {
 public:
  [[nodiscard]] explicit OnDevice(int index) noexcept : index_(index), previous_(index) {
    cudaGetDevice(&previous_);
    if (previous_ != index_) cudaSetDevice(index_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != index_ && is_in_use(previous_)) cudaSetDevice(previous_);
  }

 private:
  int index_;
  int previous_;
};

/// Page-locked host memory, which a copy can use while the host goes on, and an event for the end of that copy. Back
/// ends live until the process ends, and so do these.
struct Pinned {
  explicit Pinned(std::size_t bytes) {
    check(cudaMallocHost(&data, bytes), "to allocate pinned memory");
    check(cudaEventCreateWithFlags(&copied, cudaEventDisableTiming), "to create an event");
  }

  void record(cudaStream_t stream) const { check(cudaEventRecord(copied, stream), "to record an event"); }
  void wait() const { check(cudaEventSynchronize(copied), "while running a kernel"); }
  void wait_if_busy() const {
    if (cudaEventQuery(copied) == cudaSuccess) return;
    cudaGetLastError();  // Being busy is no error.
    wait();
  }

  void* data = nullptr;
  cudaEvent_t copied = nullptr;
};

}  // namespace halfstep::kernels::cuda
