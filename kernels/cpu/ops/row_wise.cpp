// The CPU's team for the kernels of shared/rows/row_wise.h: one thread, which brings each row into a buffer in the
// cache.
#include <limits>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/simd/eigen.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu {
namespace {

template <class T>
class Thread {
 public:
  explicit Thread(const RowShape& shape)
      : width_(shape.width), rows_per_sum_(shape.rows_per_sum), buffers_(most_buffers * width_) {}

  static std::int64_t column(std::int64_t place) { return place; }

  void start_row() { used_ = 1; }

  const T* read(const Rows& rows, std::int64_t row) { return line(rows, row).read(width_, new_buffer()); }

  template <class F>
  const T* exp(const F& f) {
    T* values = new_buffer();
    vector_for(0, width_, [=](std::int64_t i) { values[i] = f(i); });
    exponentiate(values, width_);
    return values;
  }

  template <class F>
  T sum(const F& f) const {
    return vector_fold(width_, T(0), formula::Add(), f);
  }

  template <class F>
  T max(const F& f) const {
    const auto larger = [](T a, T b) { return a > b ? a : b; };  // A NaN that it misses still spoils the row's sum.
    return vector_fold(width_, -std::numeric_limits<T>::infinity(), larger, f);
  }

  template <class F>
  void write(const Rows& rows, std::int64_t row, const F& f) const {
    T* values = line(rows, row).target(buffers_.data());
    vector_for(0, width_, [=](std::int64_t i) { values[i] = f(i); });
    line(rows, row).template write<T>(width_, values);
  }

  template <class F>
  void add_down(const Rows& rows, std::int64_t row, const F& f) const {
    T* sums = static_cast<T*>(rows.data) + row / rows_per_sum_ * width_;
    if (row % rows_per_sum_ == 0) std::fill_n(sums, width_, T(0));
    vector_for(0, width_, [=](std::int64_t i) { sums[i] += f(i); });
  }

  void put(const Rows& rows, std::int64_t row, T value) const { detail::store(rows.data, rows.dtype, row, value); }

 private:
  /// One to write from, and those that a kernel reads at once.
  static constexpr std::int64_t most_buffers = 6;

  StridedRun line(const Rows& rows, std::int64_t row) const {
    return StridedRun(rows.data, rows.dtype).from(row * width_);
  }
  T* new_buffer() { return buffers_.data() + used_++ * width_; }

  std::int64_t width_;
  std::int64_t rows_per_sum_;
  Workspace<T> buffers_;
  std::int64_t used_ = 1;
};

template <class T, class Kernel>
void run_rows(const Kernel& kernel) {
  const RowShape& shape = kernel.shape;
  const std::int64_t grain = ceil_div(thread_grain / 2, shape.width * shape.rows_per_sum) * shape.rows_per_sum;
  parallel_for(shape.rows, grain, [&](std::int64_t begin, std::int64_t end) {
    Thread<T> team(shape);
    for (std::int64_t row = begin; row < end; ++row) {
      team.start_row();
      kernel(team, row);
    }
  });
}

}  // namespace

void CpuBackend::for_each_row(const RowWiseKernel& kernel) {
  std::visit(
      [](const auto& chosen) { chosen.shape.compute == float64 ? run_rows<double>(chosen) : run_rows<float>(chosen); },
      kernel);
  raise_fault();
}

}  // namespace halfstep::kernels::cpu
