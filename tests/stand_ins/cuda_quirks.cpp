// Preloaded before the simulator, it makes CUDA, cuDNN or cuBLASLt behave as only some machines do, in the way that
// HALFSTEP_TEST_QUIRK names. The quirks of plans are for a program with one forward convolution.
#include <cublasLt.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#define NEXT(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, __func__))

namespace {

bool has(std::string_view quirk) {
  const char* chosen = std::getenv("HALFSTEP_TEST_QUIRK");
  return chosen != nullptr && quirk == chosen;
}

bool has_two_gpus() { return has("GPU 0 is another rank's"); }

thread_local int current_gpu = 0;

/// As on a card, a call opens a context on the thread's current GPU.
void open_context(const char* call) {
  if (!has_two_gpus() || current_gpu != 0) return;
  std::fprintf(stderr, "%s opened a context on GPU 0\n", call);
  std::_Exit(1);
}

cudnnBackendDescriptor_t first_plan = nullptr;
bool has_had_plan = false;
cudnnDataType_t latest_dtype = CUDNN_DATA_FLOAT;
void* latest_y = nullptr;

bool is_to_be_lost(std::uint16_t half) {
  return (has("the first plan loses one -inf") && half == 0xFC00) ||
         (has("the first plan loses one inf") && half == 0x7C00) ||
         (has("the first plan loses one NaN") && (half & 0x7FFF) > 0x7C00);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDeviceCount(int* count) {
  *count = has_two_gpus() ? 2 : 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_gpu = device;
  open_context(__func__);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return NEXT(cudaGetDeviceProperties)(properties, 0);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* is_active) {
  *is_active = device == 1 ? 1 : 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  open_context(__func__);
  return NEXT(cudaMalloc)(data, bytes);
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned flags) {
  open_context(__func__);
  return NEXT(cudaHostAlloc)(data, bytes, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  open_context(__func__);
  return NEXT(cudaStreamSynchronize)(stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  open_context(__func__);
  return NEXT(cudaEventSynchronize)(event);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  open_context(__func__);
  return NEXT(cudaGraphExecDestroy)(graph);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  if (has("the driver is older than the PTX")) return cudaErrorUnsupportedPtxVersion;
  return NEXT(cudaFuncGetAttributes)(attributes, kernel);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t count, const void* values) {
  if (name == CUDNN_ATTR_TENSOR_DATA_TYPE) latest_dtype = *static_cast<const cudnnDataType_t*>(values);
  if (name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS) latest_y = *static_cast<void* const*>(values);
  return NEXT(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t most, std::int64_t* count,
                                       void* values) {
  const cudnnStatus_t status = NEXT(cudnnBackendGetAttribute)(descriptor, name, type, most, count, values);
  if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE && has("every engine is nondeterministic") && *count < most) {
    static_cast<cudnnBackendNumericalNote_t*>(values)[(*count)++] = CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
  }
  if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE && !has_had_plan) {
    has_had_plan = true;
    first_plan = descriptor;
    if (has("the first plan needs 1 GiB")) *static_cast<std::int64_t*>(values) = 1 << 30;
    if (has("the first plan needs 128 MiB")) *static_cast<std::int64_t*>(values) = 128 << 20;
  }
  return status;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  if (descriptor == first_plan) first_plan = nullptr;
  return NEXT(cudnnBackendDestroyDescriptor)(descriptor);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack) {
  if (plan == first_plan && has("the first plan fails")) return CUDNN_STATUS_NOT_SUPPORTED;
  if (latest_dtype == CUDNN_DATA_HALF && has("every FP16 plan fails")) return CUDNN_STATUS_NOT_SUPPORTED;
  const cudnnStatus_t status = NEXT(cudnnBackendExecute)(handle, plan, pack);
  if (plan != first_plan || has_two_gpus()) return status;
  std::uint16_t first = 0;
  cudaDeviceSynchronize();
  cudaMemcpy(&first, latest_y, sizeof first, cudaMemcpyDeviceToHost);
  if (is_to_be_lost(first)) cudaMemset(latest_y, 0, sizeof first);
  cudaDeviceSynchronize();
  return status;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t product,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int most,
                                              cublasLtMatmulHeuristicResult_t* results, int* count) {
  const cublasStatus_t status =
      NEXT(cublasLtMatmulAlgoGetHeuristic)(handle, product, a, b, c, d, preference, most, results, count);
  if (has("the first algorithm is unusable")) results[0] = {{}, 0, CUBLAS_STATUS_NOT_SUPPORTED, 0, {}};
  return status;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
