// Recording the stream's work as a graph, and timing a library's plans.
#include <limits>
#include <utility>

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

// The relaxed mode lets the allocator call cudaMalloc meanwhile, and other threads do as they like.
void CudaBackend::begin_capture() {
  forbid_in_capture("captures another graph");
  const OnDevice current(index_);
  std::unique_lock lock(capture_mutex_);
  graph_fault_ = faults_.take();
  check(cudaStreamBeginCapture(capture_stream_, cudaStreamCaptureModeRelaxed), "to begin a graph");
  capturer_ = std::this_thread::get_id();
  lock.release();
}

Graph CudaBackend::end_capture() {
  const OnDevice current(index_);
  const std::scoped_lock lock(std::adopt_lock, capture_mutex_);
  capturer_ = std::thread::id();
  const std::shared_ptr<Faults::Slot> fault = std::exchange(graph_fault_, nullptr);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  cudaError_t status = cudaStreamEndCapture(capture_stream_, &graph);
  if (status == cudaSuccess) {
    status = cudaGraphInstantiate(&instance, graph, 0);
    cudaGraphDestroy(graph);
  }
  if (status != cudaSuccess) cudaGetLastError();  // Clears it, or the next launch would be blamed.
  check(status, "to make a graph");
  const std::shared_ptr<CUgraphExec_st> owned(instance, [this](cudaGraphExec_t done) {
    const OnDevice own_device(index_);
    cudaGraphExecDestroy(done);
  });
  return [this, owned, fault] {
    forbid_in_capture("launches another graph");
    const OnDevice own_device(index_);
    fault->launcher = std::this_thread::get_id();
    check(cudaGraphLaunch(owned.get(), stream_), "to launch a graph");
  };
}

void CudaBackend::forbid_in_capture(const char* doing) const { require(!is_capturing(), "it {}", doing); }

// A small problem takes as long as its launch, whichever plan runs it.
int CudaBackend::plans_to_time(double operations) const {
  return host_.is_deterministic() || is_capturing() || operations < 0x1p30 ? 1 : 4;
}

std::size_t CudaBackend::fastest(std::size_t count, const std::function<void(std::size_t)>& run) const {
  if (count == 1) return 0;
  const auto start = timing_event();
  const auto end = timing_event();
  std::size_t best = 0;
  float least = std::numeric_limits<float>::infinity();
  for (std::size_t i = 0; i < count; ++i) {
    run(i);  // The first call loads its kernel, and keeps the GPU busy while the timed ones are launched.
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
