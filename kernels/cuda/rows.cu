// The GPU's teams for the kernels of shared/rows.h: a warp for a short row, and a block for a long one.
#include "halfstep/kernels/cuda/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

template <class T>
class Group {
 public:
  __device__ Group(std::int64_t width, int size)
      : width_(width), size_(size), lane_(static_cast<int>(threadIdx.x) % size) {}

  __device__ auto read(const Rows& rows, std::int64_t row) const {
    return by_column([rows, first = row * width_](std::int64_t i) {
      return detail::visit_floating(rows.dtype, [&](auto stored) {
        return detail::convert<T>(static_cast<const decltype(stored)*>(rows.data)[first + i]);
      });
    });
  }

  template <class F>
  __device__ auto exp(const F& f) const {
    return by_column([f](std::int64_t i) { return std::exp(f(i)); });
  }

  template <class F>
  __device__ T sum(const F& f) const {
    return fold(T(0), formula::Add(), f);
  }

  template <class F>
  __device__ T max(const F& f) const {
    return fold(T(-INFINITY), formula::Maximum(), f);
  }

  template <class F>
  __device__ void write(const Rows& rows, std::int64_t row, const F& f) const {
    for (std::int64_t i = lane_; i < width_; i += size_) store(rows, row * width_ + i, f(i));
  }

  __device__ void put(const Rows& rows, std::int64_t row, T value) const {
    if (lane_ == 0) store(rows, row, value);
  }

 private:
  template <class F>
  struct Columns {
    __device__ T operator[](std::int64_t i) const { return f(i); }
    F f;
  };

  template <class F>
  __device__ static Columns<F> by_column(const F& f) {
    return {f};
  }

  __device__ static void store(const Rows& rows, std::int64_t index, T value) {
    detail::visit_floating(rows.dtype, [&](auto stored) {
      static_cast<decltype(stored)*>(rows.data)[index] = detail::convert<decltype(stored)>(value);
    });
  }

  template <class Combine, class F>
  __device__ T fold(T total, Combine combine, const F& f) const {
    for (std::int64_t i = lane_; i < width_; i += size_) total = combine(total, f(i));
    return size_ == warp_threads ? fold_warp(total, combine) : fold_block(total, combine);
  }

  std::int64_t width_;
  int size_;
  int lane_;
};

template <class T, class Kernel>
__global__ void rows_kernel(const __grid_constant__ Kernel kernel, int team_size) {
  Group<T> team(kernel.shape.width, team_size);
  const std::int64_t row = first_item() / team_size;
  if (row < kernel.shape.rows) kernel(team, row);
}

}  // namespace

void CudaBackend::for_each_row(const RowKernel& kernel) {
  std::visit(
      [&]<class Kernel>(const Kernel& chosen) {
        const int team_size = chosen.shape.width <= 1024 ? warp_threads : block_threads;
        launch(*this, chosen.shape.compute == float64 ? rows_kernel<double, Kernel> : rows_kernel<float, Kernel>,
               ceil_div(chosen.shape.rows * team_size, block_threads), block_threads, chosen, team_size);
      },
      kernel);
}

}  // namespace halfstep::kernels::cuda
