#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "halfstep/kernels/cuda/faults.h"
#include "halfstep/kernels/cuda/runtime.h"
#include "halfstep/kernels/plugin.h"

namespace halfstep::kernels::cuda {

struct Cublas;
struct Cudnn;

std::string cublas_version();
std::string cudnn_version();
/// Loads one of our kernels on the current GPU, for which the driver may have to compile it.
cudaError_t load_a_kernel();

/// One GPU. The work of all threads, but for `copy_ahead`, runs on one stream, in order. So any thread may use a tensor
/// as soon as another has launched the work that makes it, and the allocator may reuse a block at once. A thread that
/// captures records on a second stream, where nothing runs, and its graph is launched on the first.
class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, Host host);

  void* allocate(std::size_t bytes) override;
  void free(void* data) noexcept override;
  std::size_t capacity() const override { return properties_.totalGlobalMem; }
  void copy_from_host(void* data, const void* host, std::size_t bytes) override;
  void copy_to_host(void* host, const void* data, std::size_t bytes) override;
  void fill_zero(void* data, std::size_t bytes) override;
  void wait() override;
  void drain() noexcept override;

  std::vector<std::string> describe() const override;
  bool is_native(DType dtype) const override { return dtype != bfloat16 || properties_.major >= 8; }
  void* native_stream() const override { return stream(); }
  Reading read_later(const double* data, std::size_t count) override;
  void copy_within(void* to, const void* from, std::size_t bytes) override;
  void copy_ahead(void* data, const void* host, std::size_t bytes) override;
  void begin_capture() override;
  Graph end_capture() override;
  Fault* fault() override;
  void run(const PerItemKernel& job) override;
  void for_each_row(const RowWiseKernel& kernel) override;
  std::int64_t rows_per_sum(const RowShape& shape) const override;
  void decide(const Decision& decision) override;

  void map(const formula::Any& formula, DType compute, const View& out, std::span<const View> inputs) override;
  void reduce(Reducer reducer, const View& out, const View& x, double divisor) override;
  void matmul(const View& out, const View& a, const View& b, bool accumulate) override;
  void convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed) override;
  void pool(const Pooling& job) override;
  void batch_norm(const BatchNorm& job) override;
  bool packs_gate(const BatchNorm& job) const override;
  void track(const RunningStatistics& job) override;
  void attend(const Attention& job) override;
  bool attends_twice(DType dtype, std::int64_t depth) const override { return has_flash_attention(dtype, depth, 2); }

  void sum_squares(std::span<const Flat> tensors, double factor, double* out) override;
  void convert(std::span<const Conversion> tensors, const double* factor, double* overflowed) override;
  void update(const UpdateRule& rule, std::span<const Parameter> parameters, const StepState* step) override;

  Collectives* connect(Network& network) const;
  std::vector<std::string> slow_plans();

  int index() const { return index_; }
  /// Whether the calling thread is.
  bool is_capturing() const { return capturer_ == std::this_thread::get_id(); }
  void forbid_in_capture(const char* doing) const;
  /// For the calling thread's work.
  cudaStream_t stream() const { return is_capturing() ? capture_stream_ : stream_; }
  /// Blocks of 256 threads that fill the card.
  std::int64_t resident_blocks() const { return std::int64_t{8} * properties_.multiProcessorCount; }
  std::shared_ptr<void> scratch(std::size_t bytes) const { return host_.scratch(bytes); }
  /// `resident_blocks()` counters for `arrives_last`.
  unsigned* arrivals() const { return arrivals_; }

  /// How many of a library's plans are worth timing, and which of `count` is the fastest.
  int plans_to_time(double operations) const;
  std::size_t fastest(std::size_t count, const std::function<void(std::size_t)>& run) const;

 private:
  void upload(void* data, const void* host, std::size_t bytes, cudaStream_t stream);
  /// Runs the job if it adds whole rows, and says whether it did.
  bool scatter_rows(const ScatterAdd& job);
  bool has_flash_attention(DType dtype, std::int64_t depth, int order) const;
  void flash_attention(const Attention& job) const;
  void require_native(const char* op, DType dtype) const;

  int index_;
  Host host_;
  cudaDeviceProp properties_{};
  cudaStream_t stream_ = nullptr;
  cudaStream_t copy_stream_ = nullptr;
  unsigned* arrivals_ = nullptr;
  Faults faults_;

  // One thread captures at a time, and holds the mutex meanwhile.
  std::mutex capture_mutex_;
  std::atomic<std::thread::id> capturer_;
  cudaStream_t capture_stream_ = nullptr;
  std::shared_ptr<Faults::Slot> graph_fault_;

  std::mutex pinned_mutex_;
  std::vector<Pinned> uploads_;
  std::size_t uploads_made_ = 0;
  std::vector<std::shared_ptr<Pinned>> downloads_;

  // Made when first needed.
  mutable std::once_flag tensor_cores_asked_;
  mutable bool has_tensor_cores_ = false;
  std::mutex library_mutex_;
  std::shared_ptr<Cublas> cublas_;
  std::shared_ptr<Cudnn> cudnn_;
};

}  // namespace halfstep::kernels::cuda
