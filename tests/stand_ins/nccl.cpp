// Takes NCCL's place in the simulator, which has none. It carries the same calls through the host, on MPI.
#include <mpi.h>
#include <nccl.h>

#include <cstring>
#include <vector>

namespace {

constexpr char the_id[] = "made on rank 0";

template <class Exchange>
ncclResult_t through_host(const void* from, void* to, std::size_t bytes, cudaStream_t stream,
                          const Exchange& exchange) {
  std::vector<char> host(bytes);
  cudaMemcpyAsync(host.data(), from, bytes, cudaMemcpyDeviceToHost, stream);
  cudaStreamSynchronize(stream);
  exchange(host.data());
  cudaMemcpyAsync(to, host.data(), bytes, cudaMemcpyHostToDevice, stream);
  return cudaStreamSynchronize(stream) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
const char* ncclGetErrorString(ncclResult_t /*status*/) { return "the stand-in refused"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::memcpy(id->internal, the_id, sizeof the_id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* /*ranks*/, int size, ncclUniqueId id, int rank) {
  int true_size = 0;
  int true_rank = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &true_size);
  MPI_Comm_rank(MPI_COMM_WORLD, &true_rank);
  const bool fits = size == true_size && rank == true_rank && std::strcmp(id.internal, the_id) == 0;
  return fits ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*ranks*/, ncclResult_t* state) { return *state = ncclSuccess; }

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t dtype, ncclRedOp_t op,
                           ncclComm_t /*ranks*/, cudaStream_t stream) {
  if (op != ncclSum || (dtype != ncclFloat32 && dtype != ncclFloat64)) return ncclInvalidArgument;
  const bool is_wide = dtype == ncclFloat64;
  return through_host(from, to, count * (is_wide ? 8 : 4), stream, [&](void* host) {
    MPI_Allreduce(MPI_IN_PLACE, host, static_cast<int>(count), is_wide ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t dtype, int root,
                           ncclComm_t /*ranks*/, cudaStream_t stream) {
  if (dtype != ncclUint8) return ncclInvalidArgument;
  return through_host(from, to, count, stream,
                      [&](void* host) { MPI_Bcast(host, static_cast<int>(count), MPI_BYTE, root, MPI_COMM_WORLD); });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
