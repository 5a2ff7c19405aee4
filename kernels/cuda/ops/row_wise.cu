// The GPU's teams for the kernels of shared/rows/row_wise.h: a warp for a short row, and a block for a long one.
#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

template <int Size>
struct Threads {
  template <class T>
  class Team {
   public:
    __device__ explicit Team(std::int64_t width) : width_(width) {}

    // Choosing among values, and not among branches, lets the loads of several columns be under way at once.
    __device__ auto read(const Rows& rows, std::int64_t row) const {
      return by_column([rows, first = row * width_](std::int64_t i) -> T {
        if constexpr (std::is_same_v<T, double>) {
          return detail::load<T>(rows.data, rows.dtype, first + i);
        } else {
          const bool is_wide = rows.dtype == DType::float32;
          const float wide = is_wide ? static_cast<const float*>(rows.data)[first + i] : 0;
          const std::uint16_t bits = is_wide ? 0 : static_cast<const std::uint16_t*>(rows.data)[first + i];
          const float half = detail::Half{bits}.widen();
          return is_wide ? wide : (rows.dtype == DType::float16 ? half : detail::BFloat16{bits}.widen());
        }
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
      for (std::int64_t first = lane(); first < width_; first += at_once * Size) {
        T values[at_once];
#pragma unroll
        for (int i = 0; i < at_once; ++i) values[i] = f(std::min(first + i * Size, width_ - 1));
        detail::visit_floating(rows.dtype, [&](auto stored) {
          auto* to = static_cast<decltype(stored)*>(rows.data) + row * width_ + first;
          for (int i = 0; i < at_once; ++i) {
            if (first + i * Size < width_) to[i * Size] = detail::convert<decltype(stored)>(values[i]);
          }
        });
      }
    }

    template <class F>
    __device__ void add_down(const Rows& rows, std::int64_t row, const F& f) const {
      write(rows, row, f);
    }

    __device__ void put(const Rows& rows, std::int64_t row, T value) const {
      if (lane() == 0) detail::store(rows.data, rows.dtype, row, value);
    }

   private:
    static constexpr int at_once = std::is_same_v<T, double> ? 1 : 4;

    template <class F>
    struct Columns {
      __device__ T operator[](std::int64_t i) const { return f(i); }
      F f;
    };

    template <class F>
    __device__ static Columns<F> by_column(const F& f) {
      return {f};
    }

    __device__ static int lane() { return static_cast<int>(threadIdx.x) % Size; }

    template <class Combine, class F>
    __device__ T fold(T total, Combine combine, const F& f) const {
      total = fold_items<at_once>(total, combine, lane(), width_, Size, f);
      return Size == warp_threads ? fold_warp(total, combine) : fold_block(total, combine);
    }

    std::int64_t width_;
  };
};

template <class T, int Size, class Kernel>
__global__ void __launch_bounds__(block_threads) rows_kernel(const __grid_constant__ Kernel kernel) {
  typename Threads<Size>::template Team<T> team(kernel.shape.width);
  const std::int64_t row = first_item() / Size;
  if (row < kernel.shape.rows) kernel(team, row);
}

template <int Size, class Kernel>
void launch_rows(const CudaBackend& backend, const Kernel& kernel) {
  launch(backend,
         kernel.shape.compute == float64 ? rows_kernel<double, Size, Kernel> : rows_kernel<float, Size, Kernel>,
         ceil_div(kernel.shape.rows * Size, block_threads), block_threads, kernel);
}

}  // namespace

void CudaBackend::for_each_row(const RowWiseKernel& kernel) {
  std::visit(
      [&](const auto& chosen) {
        chosen.shape.width < block_threads ? launch_rows<warp_threads>(*this, chosen)
                                           : launch_rows<block_threads>(*this, chosen);
      },
      kernel);
}

}  // namespace halfstep::kernels::cuda
