// The collectives of a GPU. NCCL is loaded when ranks first connect, so a single GPU does without it.
#include "halfstep/core/check.h"
#include "halfstep/kernels/cuda/cuda_backend.h"

#if __has_include(<nccl.h>)
#include <dlfcn.h>
#include <nccl.h>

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
  Nccl(const CudaBackend& backend, Network& network) : backend_(backend) {
    const OnDevice current(backend_.index());
    ncclUniqueId id{};
    if (network.rank() == 0) check_nccl(HALFSTEP_NCCL(ncclGetUniqueId)(&id), "to start");
    network.broadcast(&id, sizeof id);
    check_nccl(HALFSTEP_NCCL(ncclCommInitRank)(&ranks_, network.size(), id, network.rank()), "to connect the GPUs");
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "to create a stream");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest), "to create a stream");
    check(cudaEventCreateWithFlags(&reached_, cudaEventDisableTiming), "to create an event");
  }

  void start_sum(const Flat& values) override {
    const OnDevice current(backend_.index());
    follow_kernels();
    check_nccl(
        HALFSTEP_NCCL(ncclAllReduce)(values.data, values.data, values.size,
                                     values.dtype == float64 ? ncclFloat64 : ncclFloat32, ncclSum, ranks_, stream_),
        "to sum gradients");
  }

  // A network that fails leaves NCCL's kernels spinning, and says so only to those who ask.
  void finish_sums() override {
    const OnDevice current(backend_.index());
    while (cudaStreamQuery(stream_) == cudaErrorNotReady) {
      ncclResult_t state = ncclSuccess;
      check_nccl(HALFSTEP_NCCL(ncclCommGetAsyncError)(ranks_, &state), "to report its state");
      if (state != ncclSuccess) HALFSTEP_NCCL(ncclCommAbort)(ranks_);
      check_nccl(state, "while ranks exchanged tensors");
    }
    check(cudaStreamSynchronize(stream_), "while ranks exchanged tensors");
  }

  void broadcast(void* data, std::size_t bytes) override {
    const OnDevice current(backend_.index());
    follow_kernels();
    check_nccl(HALFSTEP_NCCL(ncclBroadcast)(data, data, bytes, ncclUint8, 0, ranks_, stream_), "to copy weights");
    finish_sums();
  }

 private:
  void follow_kernels() const {
    check(cudaEventRecord(reached_, backend_.stream()), "to record an event");
    check(cudaStreamWaitEvent(stream_, reached_), "to wait for an event");
  }

  const CudaBackend& backend_;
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
