#include "halfstep/kernels/cuda/cuda_backend.h"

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

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  require(status != cudaErrorInsufficientDriver, "the NVIDIA driver is too old for CUDA {}. Update it",
          dotted(CUDART_VERSION));
  require(status == cudaSuccess && count > 0, "the NVIDIA driver offers no GPU ({})", cudaGetErrorString(status));
  return count;
}

Backend* create(int index, Scratch scratch) { return new CudaBackend(index, std::move(scratch)); }

}  // namespace

extern "C" [[gnu::visibility("default")]] const Plugin halfstep_cuda_plugin = {count_devices, create};

CudaBackend::CudaBackend(int index, Scratch scratch) : index_(index), scratch_(std::move(scratch)) {
  const OnDevice current(index_);
  check(cudaGetDeviceProperties(&properties_, index), "to describe the GPU");
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "to create a stream");
  void* host = nullptr;
  void* device = nullptr;
  check(cudaHostAlloc(&host, sizeof(Fault), cudaHostAllocMapped), "to allocate pinned memory");
  check(cudaHostGetDevicePointer(&device, host, 0), "to map pinned memory");
  host_fault_ = new (host) Fault;
  device_fault_ = static_cast<Fault*>(device);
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
  cudaStreamSynchronize(stream_);
  cudaFree(data);
}

// Through a ring of pinned buffers, so the host waits only when it is a whole ring ahead.
void CudaBackend::copy_from_host(void* data, const void* host, std::size_t bytes) {
  const OnDevice current(index_);
  const std::scoped_lock lock(pinned_mutex_);
  for (std::size_t done = 0; done < bytes; done += upload_bytes) {
    if (uploads_.size() < upload_buffers) uploads_.emplace_back(upload_bytes);
    const Pinned& buffer = uploads_[uploads_made_++ % upload_buffers];
    const std::size_t size = std::min(upload_bytes, bytes - done);
    buffer.wait();
    std::memcpy(buffer.data, static_cast<const std::byte*>(host) + done, size);
    check(cudaMemcpyAsync(static_cast<std::byte*>(data) + done, buffer.data, size, cudaMemcpyHostToDevice, stream_),
          "to copy to the GPU");
    buffer.record(stream_);
  }
}

void CudaBackend::copy_to_host(void* host, const void* data, std::size_t bytes) {
  const OnDevice current(index_);
  check(cudaMemcpyAsync(host, data, bytes, cudaMemcpyDeviceToHost, stream_), "to copy from the GPU");
  wait();
}

void CudaBackend::fill_zero(void* data, std::size_t bytes) {
  const OnDevice current(index_);
  check(cudaMemsetAsync(data, 0, bytes, stream_), "to fill memory");
}

void CudaBackend::wait() {
  check(cudaStreamSynchronize(stream_), "while running a kernel");
  raise_fault();
}

void CudaBackend::raise_fault() {
  if (host_fault_->kind == Fault::Kind::none) return;
  check(cudaStreamSynchronize(stream_), "while running a kernel");  // The kernel may still be writing the details.
  std::exchange(*host_fault_, {}).raise();
}

Reading CudaBackend::read_later(const double* data, std::size_t count) {
  require(count * sizeof(double) <= download_bytes, "read_later: {} values are too many", count);
  const OnDevice current(index_);
  const std::scoped_lock lock(pinned_mutex_);
  const auto idle = std::ranges::find_if(downloads_, [](const auto& buffer) { return buffer.use_count() == 1; });
  const std::shared_ptr<Pinned> buffer =
      idle != downloads_.end() ? *idle : downloads_.emplace_back(std::make_shared<Pinned>(download_bytes));
  check(cudaMemcpyAsync(buffer->data, data, count * sizeof(double), cudaMemcpyDeviceToHost, stream_),
        "to copy from the GPU");
  buffer->record(stream_);
  return [this, buffer, count] {
    buffer->wait();
    raise_fault();
    const auto* values = static_cast<const double*>(buffer->data);
    return std::vector(values, values + count);
  };
}

std::vector<std::string> CudaBackend::describe() const {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "to ask the driver's version");
  return {fmt::format("{}, compute capability {}.{}, {} MiB", +properties_.name, properties_.major, properties_.minor,
                      properties_.totalGlobalMem >> 20),
          fmt::format("CUDA {}, with a driver for {}", dotted(CUDART_VERSION), dotted(driver)),
          "cuBLAS " + cublas_version(), "cuDNN " + cudnn_version()};
}

void CudaBackend::require_native(const char* op, DType dtype) const {
  require(is_native(dtype), "{}: the {} has no {}, which came with compute capability 8.0. Use float16.", op,
          +properties_.name, dtype);
}

}  // namespace halfstep::kernels::cuda
