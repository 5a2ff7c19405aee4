// Kernels compute on short runs of float, double or int64_t that stay in the nearest cache. A StridedRun brings any
// dtype and stride to that form and back, so each kernel is compiled once for all of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "halfstep/core/dtype.h"
#include "halfstep/core/storage.h"

namespace halfstep::kernels::cpu {

/// Elements in one run.
inline constexpr std::int64_t run_length = 1024;

class StridedRun {
 public:
  StridedRun(const void* data, DType dtype, std::int64_t stride = 1)
      : data_(static_cast<std::byte*>(const_cast<void*>(data))), dtype_(dtype), stride_(stride) {}

  void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  std::int64_t stride() const { return stride_; }
  bool is_dense() const { return stride_ == 1; }

  /// The line that starts `elements` further on in memory.
  StridedRun from(std::int64_t elements) const { return {data_ + elements * size_of(dtype_), dtype_, stride_}; }

  /// Asks for `count` dense values that will be wanted soon. They need not exist.
  void prefetch(std::int64_t count) const {
    for (std::int64_t at = 0; at < count * size_of(dtype_); at += 64) __builtin_prefetch(data_ + at, 0, 2);
  }

  /// `count` values: in place if they already have this form, else converted into `buffer`.
  template <class T>
  const T* read(std::int64_t count, T* buffer) const;

  /// Where to compute values that `write` is then given.
  template <class T>
  T* target(T* buffer) const {
    return holds<T>() ? reinterpret_cast<T*>(data_) : buffer;
  }

  template <class T>
  void write(std::int64_t count, const T* values) const;

 private:
  template <class T>
  bool holds() const {
    return dtype_ == detail::dtype_of<T>() && stride_ == 1;
  }

  std::byte* data_;
  DType dtype_;
  std::int64_t stride_;
};

// Whole arrays, on all threads.
void widen_array(float* out, const StridedRun& in, std::int64_t count);
void add_array(float* sums, const StridedRun& terms, std::int64_t count);
void round_array(const StridedRun& out, const float* in, std::int64_t count);

/// Uninitialised memory from the caching allocator.
template <class T>
class Workspace {
 public:
  explicit Workspace(std::int64_t count) : storage_(Device::cpu(), count * sizeof(T)) {}

  T* data() const { return static_cast<T*>(storage_.data()); }

 private:
  detail::Storage storage_;
};

}  // namespace halfstep::kernels::cpu
