// The three steps of shared/batch_norm.h, in two launches: the last block to finish its sums also solves. Neighbouring
// threads take neighbouring channels, in 16 bits a pack of eight each, and the rest of a block takes other rows.
#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

using detail::convert;

/// Rows that a thread sums in T before it adds them to its total in double.
constexpr int short_run = 32;

/// A thread's place, and its `Width` channels of each row.
template <class Stored, int Width>
struct Columns {
  using T = detail::Wide<Stored>;
  static constexpr int lanes = Width > 1 ? 8 : warp_threads;
  static constexpr int block_channels = lanes * Width;
  static constexpr int block_rows = block_threads / lanes;

  struct alignas(Width * sizeof(Stored)) Values {
    __device__ T operator[](int w) const { return convert<T>(stored[w]); }
    Stored stored[Width];
  };

  __device__ Values read(const void* data, std::int64_t row) const {
    return data != nullptr ? static_cast<const Values*>(data)[(row * channels + first) / Width] : Values{};
  }
  __device__ void write(void* data, std::int64_t row, const Values& values) const {
    static_cast<Values*>(data)[(row * channels + first) / Width] = values;
  }

  /// A bit for each channel, which is set where the ReLU lets the gradient through.
  __device__ unsigned read_gate(const BatchNorm& job, std::int64_t row) const {
    if (job.gate == nullptr) return ~0U;
    if (Width == 8 && job.gate_bits != nullptr) return job.gate_bits[(row * channels + first) / Width];
    return bits_of(read(job.gate, row));
  }
  __device__ static unsigned bits_of(const Values& y) {
    unsigned bits = 0;
    for (int w = 0; w < Width; ++w) bits |= (y[w] <= 0 ? 0U : 1U) << w;
    return bits;
  }

  /// Adds up the block's rows. Each of its first `block_channels` threads gets one channel's totals.
  template <int Sums>
  __device__ void fold(const double (&mine)[Sums][Width], double (&totals)[Sums]) const {
    __shared__ double of_warp[Sums][block_threads / warp_threads][block_channels];
    __syncthreads();  // An earlier fold may still be reading.
    for (int k = 0; k < Sums; ++k) {
      for (int w = 0; w < Width; ++w) {
        double value = mine[k][w];
        for (int distance = lanes; distance < warp_threads; distance *= 2)
          value += __shfl_xor_sync(~0U, value, distance);
        if (threadIdx.x % warp_threads < lanes)
          of_warp[k][threadIdx.x / warp_threads][threadIdx.x % lanes * Width + w] = value;
      }
    }
    __syncthreads();
    for (int k = 0; k < Sums; ++k) {
      totals[k] = 0;
      for (const auto& part : of_warp[k]) totals[k] += part[threadIdx.x % block_channels];
    }
  }

  std::int64_t channels;
  std::int64_t first = std::int64_t{blockIdx.x} * block_channels + threadIdx.x % lanes * Width;
  int row_in_block = static_cast<int>(threadIdx.x) / lanes;
  std::int64_t first_row = std::int64_t{blockIdx.y} * block_rows + row_in_block;
  std::int64_t row_stride = std::int64_t{gridDim.y} * block_rows;
};

template <class Pass, class Mine>
__device__ void sum_rows(const BatchNorm& job, const Mine& my,
                         double (&mine)[Pass::sums][Mine::block_channels / Mine::lanes]) {
  using T = typename Mine::T;
  constexpr int width = Mine::block_channels / Mine::lanes;
  constexpr int at_once = Pass::inputs == 1 ? 4 : 2;
  T centres[width];
  for (int w = 0; w < width; ++w) centres[w] = Pass::centre(job, my.first + w);
  for (std::int64_t row = my.first_row; row < job.rows;) {
    T run[Pass::sums][width] = {};
    for (int done = 0; done < short_run && row < job.rows; done += at_once) {
      // Several rows are asked for before any is used, so that their waits overlap.
      typename Mine::Values x[at_once], g[at_once], u[at_once];
      unsigned open[at_once];
#pragma unroll
      for (int i = 0; i < at_once; ++i) {
        const std::int64_t from = std::min(row + i * my.row_stride, job.rows - 1);
        x[i] = my.read(job.inputs[0], from);
        g[i] = my.read(Pass::inputs > 1 ? job.inputs[1] : nullptr, from);
        u[i] = my.read(Pass::inputs > 2 ? job.inputs[2] : nullptr, from);
        open[i] = Pass::inputs > 1 ? my.read_gate(job, from) : 0;
      }
#pragma unroll
      for (int i = 0; i < at_once; ++i, row += my.row_stride) {
        if (row >= job.rows) continue;
#pragma unroll
        for (int w = 0; w < width; ++w) {
          const T passed = (open[i] >> w & 1) != 0 ? g[i][w] : 0;
          for (int k = 0; k < Pass::sums; ++k) run[k][w] += Pass::term(k, x[i][w] - centres[w], passed, u[i][w]);
        }
      }
    }
    for (int k = 0; k < Pass::sums; ++k) {
      for (int w = 0; w < width; ++w) mine[k][w] += run[k][w];
    }
  }
}

/// `parts` is (gridDim.y, sums, C).
template <class Pass, class Stored, int Width>
__global__ void __launch_bounds__(block_threads) batch_norm_solve(const __grid_constant__ BatchNorm job, double* parts,
                                                                  unsigned* arrivals, detail::Wide<Stored>* table) {
  const Columns<Stored, Width> my{job.channels};
  const std::int64_t channel = std::int64_t{blockIdx.x} * my.block_channels + threadIdx.x;
  const bool has_channel = threadIdx.x < my.block_channels && channel < job.channels;
  double mine[Pass::sums][Width] = {};
  double totals[Pass::sums];
  if (my.first < job.channels && (job.training || job.order > 0)) sum_rows<Pass>(job, my, mine);
  my.fold(mine, totals);
  if (gridDim.y > 1) {
    for (int k = 0; has_channel && k < Pass::sums; ++k) {
      parts[(std::int64_t{blockIdx.y} * Pass::sums + k) * job.channels + channel] = totals[k];
    }
    if (!arrives_last(arrivals + blockIdx.x, gridDim.y)) return;
    double gathered[Pass::sums][Width] = {};
    for (std::int64_t part = my.row_in_block; my.first < job.channels && part < gridDim.y; part += my.block_rows) {
      for (int k = 0; k < Pass::sums; ++k) {
        const double* from = parts + (part * Pass::sums + k) * job.channels + my.first;
        for (int w = 0; w < Width; ++w) gathered[k][w] += __ldcg(from + w);
      }
    }
    my.fold(gathered, totals);
  }
  if (has_channel) Pass::solve(job, channel, totals, table);
}

template <class Pass, class Stored, int Width>
__global__ void __launch_bounds__(block_threads)
    batch_norm_combine(const __grid_constant__ BatchNorm job, const detail::Wide<Stored>* table) {
  using T = detail::Wide<Stored>;
  const Columns<Stored, Width> my{job.channels};
  if (my.first >= job.channels) return;
  T means[Width];
  T columns[Width][Pass::coefficients];
  for (int w = 0; w < Width; ++w) {
    means[w] = static_cast<const T*>(job.mean)[my.first + w];
    for (int k = 0; k < Pass::coefficients; ++k) columns[w][k] = table[k * job.channels + my.first + w];
  }
  for (std::int64_t row = my.first_row; row < job.rows; row += my.row_stride) {
    const auto x = my.read(job.inputs[0], row);
    auto g = my.read(Pass::inputs > 1 ? job.inputs[1] : nullptr, row);
    const auto u = my.read(Pass::inputs > 2 ? job.inputs[2] : nullptr, row);
    const unsigned open = Pass::inputs > 1 ? my.read_gate(job, row) : ~0U;
    const auto addend = my.read(Pass::inputs != 2 ? job.addend : nullptr, row);
    for (int w = 0; w < Width; ++w) {
      if ((open >> w & 1) == 0) g.stored[w] = Stored{};
    }
    if (Pass::inputs == 2 && job.outputs[1] != nullptr) my.write(job.outputs[1], row, g);
#pragma unroll
    for (int j = 0; j < Pass::outputs; ++j) {
      auto out = x;
#pragma unroll
      for (int w = 0; w < Width; ++w) {
        T value = Pass::combine(j, columns[w], 1, x[w] - means[w], g[w], u[w]);
        if (Pass::has_tail(j)) value = Pass::through_tail(job.rectifies, value + addend[w], T(open >> w & 1));
        out.stored[w] = convert<Stored>(value);
      }
      my.write(job.outputs[j], row, out);
      if (Pass::inputs == 1 && Width == 8 && job.gate_bits != nullptr) {
        job.gate_bits[(row * job.channels + my.first) / Width] = my.bits_of(out);
      }
    }
  }
}

__global__ void track_kernel(const RunningStatistics job) {
  bool is_fit = true;
  for (std::int64_t c = threadIdx.x; c < job.channels; c += blockDim.x) is_fit = is_fit && job.is_fit(c);
  if (__syncthreads_and(is_fit) == 0) return;
  for (std::int64_t c = threadIdx.x; c < job.channels; c += blockDim.x) job.update(c);
}

bool has_whole_packs(const BatchNorm& job) {
  return job.channels % 8 == 0 && are_aligned({job.inputs[0], job.inputs[1], job.inputs[2], job.outputs[0],
                                               job.outputs[1], job.gate, job.addend});
}

template <class Pass, class Stored, int Width>
void launch_batch_norm(const CudaBackend& backend, const BatchNorm& job) {
  using Mine = Columns<Stored, Width>;
  using T = typename Mine::T;
  const std::int64_t columns = ceil_div(job.channels, Mine::block_channels);
  const auto rows_of_blocks = [&](std::int64_t most_blocks) {
    return std::min(ceil_div(job.rows, 4 * Mine::block_rows), ceil_div(most_blocks, columns));
  };
  // Fewer blocks sum than combine, since one of them must then read all of their parts.
  const std::int64_t part_count = job.training || job.order > 0 ? rows_of_blocks(backend.resident_blocks() / 4) : 1;
  const std::int64_t part_values = part_count * Pass::sums * job.channels;
  const std::shared_ptr<void> memory =
      backend.scratch(part_values * sizeof(double) + Pass::coefficients * job.channels * sizeof(T));
  auto* parts = static_cast<double*>(memory.get());
  auto* table = reinterpret_cast<T*>(parts + part_values);
  launch(backend, batch_norm_solve<Pass, Stored, Width>, dim3(columns, part_count), block_threads, job, parts,
         backend.arrivals(), table);
  launch(backend, batch_norm_combine<Pass, Stored, Width>, dim3(columns, rows_of_blocks(backend.resident_blocks())),
         block_threads, job, table);
}

}  // namespace

bool CudaBackend::packs_gate(const BatchNorm& job) const { return is_16_bit(job.dtype) && has_whole_packs(job); }

void CudaBackend::batch_norm(const BatchNorm& job) {
  visit_pass(job, [&]<class Pass, class Stored>(Pass /*pass*/, Stored /*stored*/) {
    if constexpr (sizeof(Stored) == 2) {
      if (has_whole_packs(job)) return launch_batch_norm<Pass, Stored, 8>(*this, job);
    }
    launch_batch_norm<Pass, Stored, 1>(*this, job);
  });
}

void CudaBackend::track(const RunningStatistics& job) { launch(*this, track_kernel, 1, block_threads, job); }

}  // namespace halfstep::kernels::cuda
