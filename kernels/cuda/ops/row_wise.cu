// The kernels of shared/rows/row_wise.h on a GPU. A row that fits is held in registers. The team below reads a longer
// one, or one of FP64, again for each use.
#include "halfstep/kernels/cuda/ops/row_registers.cuh"

namespace halfstep::kernels::cuda {
namespace {

template <class T>
class Streaming {
 public:
  __device__ explicit Streaming(std::int64_t width) : width_(width) {}

  __device__ static std::int64_t column(std::int64_t place) { return place; }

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
    for (std::int64_t first = lane(); first < width_; first += at_once * block_threads) {
      T values[at_once];
#pragma unroll
      for (int i = 0; i < at_once; ++i) values[i] = f(std::min(first + i * block_threads, width_ - 1));
      detail::visit_floating(rows.dtype, [&](auto stored) {
        auto* to = static_cast<decltype(stored)*>(rows.data) + row * width_ + first;
        for (int i = 0; i < at_once; ++i) {
          if (first + i * block_threads < width_) to[i * block_threads] = detail::convert<decltype(stored)>(values[i]);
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

  __device__ static int lane() { return static_cast<int>(threadIdx.x); }

  template <class Combine, class F>
  __device__ T fold(T total, Combine combine, const F& f) const {
    total = fold_items<at_once>(total, combine, lane(), width_, block_threads, f);
    return fold_block(total, combine);
  }

  std::int64_t width_;
};

template <class T, class Kernel>
__global__ void __launch_bounds__(block_threads) rows_kernel(const __grid_constant__ Kernel kernel) {
  Streaming<T> team(kernel.shape.width);
  kernel(team, blockIdx.x);
}

template <int Slots, int Threads, int Order, class Kernel>
__global__ void __launch_bounds__(Threads)
    held_rows_kernel(const __grid_constant__ Kernel given, Rows parts, unsigned* arrivals) {
  Kernel kernel = given;
  kernel.order = Order;  // So that it takes only the registers that this order needs.
  typename InRegisters<Slots>::template Team<float> team(kernel.shape.width);
  const std::int64_t rows = kernel.shape.rows;
  for (std::int64_t first = std::int64_t{blockIdx.x} * blockDim.y; first < rows; first += gridDim.x * blockDim.y) {
    team.set_idle(first + threadIdx.y >= rows);
    kernel(team, std::min<std::int64_t>(first + threadIdx.y, rows - 1));
  }
  if constexpr (std::is_same_v<Kernel, LayerNorm> && Order > 0) team.finish_down(kernel.outputs[1], parts, arrivals);
}

constexpr int usual_slots = 16;
constexpr int usual_threads = InRegisters<usual_slots>::most_summing_threads;

bool fits_registers(const RowShape& shape, int slots, int threads) {
  return shape.compute == float32 && shape.width <= slots * threads;
}

template <int Slots, int Threads, int Order, class Kernel>
void launch_held(const CudaBackend& backend, const Kernel& kernel) {
  constexpr bool sums_down = std::is_same_v<Kernel, LayerNorm> && Order > 0;
  const RowShape& shape = kernel.shape;
  const auto team = static_cast<unsigned>(ceil_div(shape.width, Slots * warp_threads) * warp_threads);
  // A loss's team may leave early, and so must have its barriers to itself.
  const unsigned lines = sums_down ? Threads / team : (team == warp_threads ? 4 : 1);
  const std::int64_t blocks =
      std::min(ceil_div(shape.rows, lines), backend.resident_blocks() * (sums_down ? 1 : 64) / 8);
  const std::shared_ptr<void> parts = backend.scratch(sums_down ? blocks * shape.width * sizeof(float) : 0);
  launch(backend, held_rows_kernel<Slots, Threads, Order, Kernel>, blocks, dim3(team, lines), kernel, Rows{parts.get()},
         backend.arrivals());
}

template <class Kernel>
void launch_rows(const CudaBackend& backend, const Kernel& kernel) {
  const RowShape& shape = kernel.shape;
  if (fits_registers(shape, usual_slots, usual_threads)) {
    if (kernel.order == 0) return launch_held<usual_slots, usual_threads, 0>(backend, kernel);
    if (kernel.order == 1) return launch_held<usual_slots, usual_threads, 1>(backend, kernel);
    if constexpr (!std::is_same_v<Kernel, Softmax>) return launch_held<usual_slots, usual_threads, 2>(backend, kernel);
  }
  if constexpr (std::is_same_v<Kernel, CrossEntropy>) {
    if (fits_registers(shape, 32, 1024) && kernel.order == 0) return launch_held<32, 1024, 0>(backend, kernel);
    if (fits_registers(shape, 32, 1024) && kernel.order == 1) return launch_held<32, 1024, 1>(backend, kernel);
  }
  launch(backend, shape.compute == float64 ? rows_kernel<double, Kernel> : rows_kernel<float, Kernel>, shape.rows,
         block_threads, kernel);
}

}  // namespace

std::int64_t CudaBackend::rows_per_sum(const RowShape& shape) const {
  return fits_registers(shape, usual_slots, usual_threads) ? shape.rows : 1;
}

void CudaBackend::for_each_row(const RowWiseKernel& kernel) {
  std::visit([&](const auto& chosen) { launch_rows(*this, chosen); }, kernel);
}

}  // namespace halfstep::kernels::cuda
