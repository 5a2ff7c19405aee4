// Recording the stream's work as a graph, and timing a library's plans.
#include <limits>

#include "halfstep/core/check.h"
#include "halfstep/kernels/cuda/cuda_backend.h"

namespace halfstep::kernels::cuda {
namespace {

std::shared_ptr<CUevent_st> timing_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "to create an event");
  return {event, cudaEventDestroy};
}

}  // namespace

// The relaxed mode lets the allocator call cudaMalloc meanwhile.
void CudaBackend::begin_capture() {
  const OnDevice current(index_);
  check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "to begin a graph");
  is_capturing_ = true;
}

Graph CudaBackend::end_capture() {
  const OnDevice current(index_);
  is_capturing_ = false;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  cudaError_t status = cudaStreamEndCapture(stream_, &graph);
  if (status == cudaSuccess) {
    status = cudaGraphInstantiate(&instance, graph, 0);
    cudaGraphDestroy(graph);
  }
  if (status != cudaSuccess) cudaGetLastError();  // Clears it, or the next launch would be blamed.
  check(status, "to make a graph");
  return [this, owned = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy)] {
    const OnDevice own_device(index_);
    check(cudaGraphLaunch(owned.get(), stream_), "to launch a graph");
  };
}

void CudaBackend::forbid_in_capture(const char* doing) const { require(!is_capturing_, "it {}", doing); }

// A small problem takes as long as its launch, whichever plan runs it.
int CudaBackend::plans_to_time(double operations) const {
  return host_.is_deterministic() || is_capturing_ || operations < 0x1p30 ? 1 : 4;
}

std::size_t CudaBackend::fastest(std::size_t count, const std::function<void(std::size_t)>& run) const {
  if (count == 1) return 0;
  const auto start = timing_event();
  const auto end = timing_event();
  std::size_t best = 0;
  float least = std::numeric_limits<float>::infinity();
  for (std::size_t i = 0; i < count; ++i) {
    run(i);  // The first call loads its kernel, and keeps the GPU busy while the timed ones are issued.
    check(cudaEventRecord(start.get(), stream_), "to record an event");
    for (int repeat = 0; repeat < 2; ++repeat) run(i);
    check(cudaEventRecord(end.get(), stream_), "to record an event");
    check(cudaEventSynchronize(end.get()), "while running a kernel");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "to time a plan");
    if (milliseconds < least) std::tie(best, least) = std::pair(i, milliseconds);
  }
  return best;
}

}  // namespace halfstep::kernels::cuda
