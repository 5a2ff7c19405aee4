// The collectives of a GPU. NCCL is loaded when ranks first connect, so a single GPU does without it.
#include "halfstep/core/check.h"
#include "halfstep/kernels/cuda/cuda_backend.h"

#if __has_include(<nccl.h>)
#include <dlfcn.h>
#include <nccl.h>

#include <thread>
#include <utility>

#define HALFSTEP_NCCL(function) reinterpret_cast<decltype(&(function))>(find_in_nccl(#function))

namespace halfstep::kernels::cuda {
namespace {

void* find_in_nccl(const char* function) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW);
  require(library != nullptr,
          "several GPUs need NCCL, and libnccl.so.2 is missing. Add its folder to LD_LIBRARY_PATH.");
  void* found = dlsym(library, function);
  require(found != nullptr, "libnccl.so.2 has no {}. Install a newer NCCL.", function);
  return found;
}

void check_nccl(ncclResult_t status, const char* doing) {
  if (status == ncclSuccess) return;
  fail("NCCL failed {}: {}. NCCL_DEBUG=WARN shows more.", doing, HALFSTEP_NCCL(ncclGetErrorString)(status));
}

/// It has a stream of its own, so that sums run beside the backward pass. Like its back end, it lives until the process
/// ends: destroying a communicator waits for the other ranks, which may have failed.
class Nccl final : public Collectives {
 public:
  Nccl(const CudaBackend& backend, Network& network) : backend_(backend), network_(network) {
    const OnDevice current(backend_.index());
    ncclUniqueId id{};
    if (network.rank() == 0) check_nccl(HALFSTEP_NCCL(ncclGetUniqueId)(&id), "to start");
    network.broadcast(&id, sizeof id);
    finish_call(HALFSTEP_NCCL(ncclCommInitRank)(&ranks_, network.size(), id, network.rank()), "to connect the GPUs");
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "to create a stream");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest), "to create a stream");
    check(cudaEventCreateWithFlags(&reached_, cudaEventDisableTiming), "to create an event");
  }

  void start_sum(const Flat& values) override {
    const OnDevice current(backend_.index());
    follow_kernels();
    finish_call(
        HALFSTEP_NCCL(ncclAllReduce)(values.data, values.data, values.size,
                                     values.dtype == float64 ? ncclFloat64 : ncclFloat32, ncclSum, ranks_, stream_),
        "to sum gradients");
  }

  // A network that fails leaves NCCL's kernels spinning, and says so only to those who ask. Meanwhile MPI must be
  // called too, since another rank may need that to get as far as its own sum.
  void finish_sums() override {
    const OnDevice current(backend_.index());
    while (cudaStreamQuery(stream_) == cudaErrorNotReady) {
      cudaGetLastError();  // Being busy is no error.
      finish_call(state(), "while ranks exchanged tensors");
      network_.advance();
      std::this_thread::yield();
    }
    check(cudaStreamSynchronize(stream_), "while ranks exchanged tensors");
  }

  void broadcast(void* data, std::size_t bytes) override {
    const OnDevice current(backend_.index());
    follow_kernels();
    finish_call(HALFSTEP_NCCL(ncclBroadcast)(data, data, bytes, ncclUint8, 0, ranks_, stream_), "to copy weights");
    finish_sums();
  }

 private:
  ncclResult_t state() const {
    ncclResult_t state = ncclSuccess;
    check_nccl(HALFSTEP_NCCL(ncclCommGetAsyncError)(ranks_, &state), "to report its state");
    return state;
  }

  /// With NCCL_COMM_BLOCKING=0 a call returns before it is done. A failure is fatal to the communicator.
  void finish_call(ncclResult_t status, const char* doing) {
    while (status == ncclInProgress) status = state();
    if (status != ncclSuccess && ranks_ != nullptr) HALFSTEP_NCCL(ncclCommAbort)(std::exchange(ranks_, nullptr));
    check_nccl(status, doing);
  }

  void follow_kernels() const {
    check(cudaEventRecord(reached_, backend_.stream()), "to record an event");
    check(cudaStreamWaitEvent(stream_, reached_), "to wait for an event");
  }

  const CudaBackend& backend_;
  Network& network_;
  ncclComm_t ranks_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t reached_ = nullptr;
};

}  // namespace

Collectives* CudaBackend::connect(Network& network) const { return new Nccl(*this, network); }

}  // namespace halfstep::kernels::cuda

#else

halfstep::kernels::Collectives* halfstep::kernels::cuda::CudaBackend::connect(Network& /*network*/) const {
  fail("several GPUs need NCCL, and this build has none. Put nccl.h beside CUDA's headers, and build again.");
}

#endif
