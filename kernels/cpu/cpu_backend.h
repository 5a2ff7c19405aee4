#pragma once

#include "halfstep/kernels/backend.h"

namespace halfstep::kernels::cpu {

/// Each kernel has a file of its name. Those over many tensors share many_tensors.cpp.
class CpuBackend final : public Backend {
 public:
  void* allocate(std::size_t bytes) override;
  void free(void* data) noexcept override;
  void trim() noexcept override;
  void drop_plans() override;
  std::size_t capacity() const override;
  void copy_from_host(void* data, const void* host, std::size_t bytes) override;
  void copy_to_host(void* host, const void* data, std::size_t bytes) override;
  void fill_zero(void* data, std::size_t bytes) override;
  void wait() override {}

  std::vector<std::string> describe() const override;
  bool is_native(DType dtype) const override;
  Reading read_later(const double* data, std::size_t count) override;
  void copy_within(void* to, const void* from, std::size_t bytes) override;
  void copy_ahead(void* data, const void* host, std::size_t bytes) override;
  void begin_capture() override;
  Graph end_capture() override;
  Fault* fault() override;
  void run(const PerItemKernel& job) override;
  void for_each_row(const RowWiseKernel& kernel) override;
  void decide(const Decision& decision) override;

  void map(const formula::Any& formula, DType compute, const View& out, std::span<const View> inputs) override;
  void reduce(Reducer reducer, const View& out, const View& x, double divisor) override;
  void matmul(const View& out, const View& a, const View& b, bool accumulate) override;
  void convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed) override;
  void pool(const Pooling& job) override;
  void batch_norm(const BatchNorm& job) override;
  void track(const RunningStatistics& job) override;
  void attend(const Attention& job) override;

  void sum_squares(std::span<const Flat> tensors, double factor, double* out) override;
  void convert(std::span<const Conversion> tensors, const double* factor, double* overflowed) override;
  void update(const UpdateRule& rule, std::span<const Parameter> parameters, const StepState* step) override;

 private:
  void raise_fault();
};

}  // namespace halfstep::kernels::cpu
