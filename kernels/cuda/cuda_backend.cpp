#include "halfstep/kernels/cuda/cuda_backend.h"

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "halfstep/core/check.h"

namespace halfstep::kernels::cuda {
namespace {

constexpr std::size_t upload_bytes = 4 << 20;
constexpr std::size_t upload_buffers = 8;
constexpr std::size_t download_bytes = 256;

std::string dotted(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::string driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "to ask the driver's version");
  return dotted(version);
}

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  require(status != cudaErrorInsufficientDriver, "the NVIDIA driver is too old for CUDA {}. Update it",
          dotted(CUDART_VERSION));
  require(status == cudaSuccess && count > 0, "the NVIDIA driver offers no GPU ({})", cudaGetErrorString(status));
  return count;
}

Backend* create(int index, Host host) { return new CudaBackend(index, std::move(host)); }

std::string identify(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "to describe the GPU");
  return {properties.uuid.bytes, sizeof properties.uuid.bytes};
}

Collectives* connect_backend(Backend& backend, Network& network) {
  return static_cast<CudaBackend&>(backend).connect(network);
}

std::vector<std::string> slow_plans_of(Backend& backend) { return static_cast<CudaBackend&>(backend).slow_plans(); }

}  // namespace

extern "C" [[gnu::visibility("default")]] const Plugin halfstep_cuda_plugin = {count_devices, create, identify,
                                                                               connect_backend, slow_plans_of};

// Only the driver can say so without making a context. We do not link it, since a build machine may have none.
bool is_in_use(int index) noexcept {
  static const auto get_state = [] {
    dlopen("libcuda.so.1", RTLD_LAZY | RTLD_GLOBAL);
    return reinterpret_cast<decltype(&cuDevicePrimaryCtxGetState)>(dlsym(RTLD_DEFAULT, "cuDevicePrimaryCtxGetState"));
  }();
  unsigned flags = 0;
  int is_active = 0;
  return get_state != nullptr && get_state(index, &flags, &is_active) == CUDA_SUCCESS && is_active != 0;
}

CudaBackend::CudaBackend(int index, Host host) : index_(index), host_(std::move(host)) {
  const OnDevice current(index_);
  check(cudaGetDeviceProperties(&properties_, index), "to describe the GPU");
  require(10 * properties_.major + properties_.minor >= 75,
          "cuda:{} cannot be used: the {} has compute capability {}.{}, and 7.5 or later is needed. Use the CPU.",
          index, +properties_.name, properties_.major, properties_.minor);
  for (cudaStream_t* stream : {&stream_, &copy_stream_, &capture_stream_}) {
    const cudaError_t status = cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
    if (status == cudaSuccess) continue;
    cudaGetLastError();  // Clears it, or the next launch would be blamed.
    fail("cuda:{} cannot be used: {}. Another process may have it.", index, cudaGetErrorString(status));
  }
  if (const cudaError_t status = load_a_kernel(); status != cudaSuccess) {
    cudaGetLastError();
    fail(
        "cuda:{0} cannot be used: the {1} cannot load this build's kernels ({2}). They are from CUDA {3}, and the "
        "driver is for {4}. Build machine code for this card, with -DCMAKE_CUDA_ARCHITECTURES={5}{6}, or update the "
        "driver.",
        index, +properties_.name, cudaGetErrorString(status), dotted(CUDART_VERSION), driver_version(),
        properties_.major, properties_.minor);
  }
  check(cudaMalloc(reinterpret_cast<void**>(&arrivals_), resident_blocks() * sizeof(unsigned)), "to allocate memory");
  check(cudaMemsetAsync(arrivals_, 0, resident_blocks() * sizeof(unsigned), stream_), "to fill memory");
}

void* CudaBackend::allocate(std::size_t bytes) {
  const OnDevice current(index_);
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // Clears it, or the next launch would be blamed.
    return nullptr;
  }
  check(status, "to allocate memory");
  return data;
}

void CudaBackend::free(void* data) noexcept {
  const OnDevice current(index_);
  drain();
  cudaFree(data);
}

// Through a ring of pinned buffers, so the host waits only when it is a whole ring ahead.
void CudaBackend::upload(void* data, const void* host, std::size_t bytes, cudaStream_t stream) {
  forbid_in_capture("copies from the host to the GPU");
  const OnDevice current(index_);
  const std::scoped_lock lock(pinned_mutex_);
  for (std::size_t done = 0; done < bytes; done += upload_bytes) {
    if (uploads_.size() < upload_buffers) uploads_.emplace_back(upload_bytes);
    const Pinned& buffer = uploads_[uploads_made_++ % upload_buffers];
    const std::size_t size = std::min(upload_bytes, bytes - done);
    buffer.wait_if_busy();
    std::memcpy(buffer.data, static_cast<const std::byte*>(host) + done, size);
    check(cudaMemcpyAsync(static_cast<std::byte*>(data) + done, buffer.data, size, cudaMemcpyHostToDevice, stream),
          "to copy to the GPU");
    buffer.record(stream);
    if (stream != stream_) check(cudaStreamWaitEvent(stream_, buffer.copied), "to wait for a copy");
  }
}

void CudaBackend::copy_from_host(void* data, const void* host, std::size_t bytes) {
  upload(data, host, bytes, stream_);
}
void CudaBackend::copy_ahead(void* data, const void* host, std::size_t bytes) {
  upload(data, host, bytes, copy_stream_);
}

void CudaBackend::copy_within(void* to, const void* from, std::size_t bytes) {
  const OnDevice current(index_);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream()), "to copy on the GPU");
}

void CudaBackend::copy_to_host(void* host, const void* data, std::size_t bytes) {
  forbid_in_capture("reads a value from the GPU");
  const OnDevice current(index_);
  check(cudaMemcpyAsync(host, data, bytes, cudaMemcpyDeviceToHost, stream_), "to copy from the GPU");
  wait();
}

void CudaBackend::fill_zero(void* data, std::size_t bytes) {
  const OnDevice current(index_);
  check(cudaMemsetAsync(data, 0, bytes, stream()), "to fill memory");
}

void CudaBackend::wait() {
  forbid_in_capture("waits for the GPU");
  const OnDevice current(index_);
  check(cudaStreamSynchronize(stream_), "while running a kernel");
  faults_.raise(std::this_thread::get_id(), stream_);
}

void CudaBackend::drain() noexcept {
  const OnDevice current(index_);
  cudaStreamSynchronize(stream_);
}

Fault* CudaBackend::fault() {
  if (is_capturing()) return graph_fault_->on_device;
  const OnDevice current(index_);
  faults_.raise(std::this_thread::get_id(), stream_);  // A thread that only makes tensors for others never reads.
  return faults_.of_this_thread().on_device;
}

Reading CudaBackend::read_later(const double* data, std::size_t count) {
  forbid_in_capture("reads a value from the GPU");
  require(count * sizeof(double) <= download_bytes, "read_later: {} values are too many", count);
  const OnDevice current(index_);
  const std::scoped_lock lock(pinned_mutex_);
  const auto idle = std::ranges::find_if(downloads_, [](const auto& buffer) { return buffer.use_count() == 1; });
  const std::shared_ptr<Pinned> buffer =
      idle != downloads_.end() ? *idle : downloads_.emplace_back(std::make_shared<Pinned>(download_bytes));
  check(cudaMemcpyAsync(buffer->data, data, count * sizeof(double), cudaMemcpyDeviceToHost, stream_),
        "to copy from the GPU");
  buffer->record(stream_);
  return [this, buffer, count, launcher = std::this_thread::get_id()] {
    const OnDevice own_device(index_);
    buffer->wait();
    faults_.raise(launcher, stream_);
    const auto* values = static_cast<const double*>(buffer->data);
    return std::vector(values, values + count);
  };
}

std::vector<std::string> CudaBackend::describe() const {
  return {fmt::format("{}, compute capability {}.{}, {} MiB", +properties_.name, properties_.major, properties_.minor,
                      properties_.totalGlobalMem >> 20),
          fmt::format("CUDA {}, with a driver for {}", dotted(CUDART_VERSION), driver_version()),
          "cuBLAS " + cublas_version(), "cuDNN " + cudnn_version()};
}

void CudaBackend::require_native(const char* op, DType dtype) const {
  require(is_native(dtype), "{}: the {} has no {}, which came with compute capability 8.0. Use float16.", op,
          +properties_.name, dtype);
}

}  // namespace halfstep::kernels::cuda
