// Kernels over many tensors at once. The table of tensors travels as the kernel's argument, so a launch needs no copy,
// and each block finds its piece in it.
#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

/// The items that one block takes. A convolution's are several elements each in AdaHessian, and so fewer.
template <class Entry>
HALFSTEP_SHARED std::int64_t piece_of(const Entry& entry) {
  if constexpr (std::is_same_v<Entry, Parameter>) {
    if (entry.block_length > 1 && !entry.is_lean) return block_threads;
  }
  return 32 * block_threads;
}

template <class Entry>
struct Table {
  /// A kernel's arguments may take 4 KiB.
  static constexpr int capacity = 3900 / (sizeof(Entry) + sizeof(int));

  /// Calls `body(entry, first, end)` with this thread's first item in this block's piece, of which each thread takes
  /// `width` at a time.
  template <class Body>
  __device__ void with_my_piece(int width, const Body& body) const {
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (static_cast<int>(blockIdx.x) < end_block[middle]) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    const std::int64_t piece = piece_of(entries[low]);
    const std::int64_t begin = (blockIdx.x - (low > 0 ? end_block[low - 1] : 0)) * piece;
    const std::int64_t items = entries[low].items();
    body(entries[low], begin + threadIdx.x * width, std::min(begin + piece, items));
  }

  int blocks() const { return count > 0 ? end_block[count - 1] : 0; }

  Entry entries[capacity];
  int end_block[capacity];
  int count;
};

template <class Entry>
std::vector<Table<Entry>> make_tables(std::span<const Entry> entries) {
  std::vector<Table<Entry>> tables;
  for (const Entry& entry : entries) {
    if (tables.empty() || tables.back().count == Table<Entry>::capacity) tables.emplace_back();
    Table<Entry>& table = tables.back();
    table.end_block[table.count] =
        table.blocks() + static_cast<int>(std::max<std::int64_t>(ceil_div(entry.items(), piece_of(entry)), 1));
    table.entries[table.count++] = entry;
  }
  return tables;
}

template <class T>
__device__ double sum_of_squares(const Flat& tensor, std::int64_t first, std::int64_t end, double factor) {
  double sum = 0;
  for (std::int64_t i = first; i < end; i += block_threads * Pack<T>::size) {
    for (const T value : Pack<T>::load({tensor.data, tensor.dtype}, i, end - i).values) {
      sum += factor * value * (factor * value);
    }
  }
  return sum;
}

__global__ void squares_kernel(const __grid_constant__ Table<Flat> table, double factor, double* block_sums) {
  double sum = 0;
  table.with_my_piece(Pack<float>::size, [&](const Flat& tensor, std::int64_t first, std::int64_t end) {
    sum = tensor.dtype == DType::float64 ? sum_of_squares<double>(tensor, first, end, factor)
                                         : sum_of_squares<float>(tensor, first, end, factor);
  });
  sum = fold_block(sum, formula::Add());
  if (threadIdx.x == 0) block_sums[blockIdx.x] = sum;
}

template <class T>
__device__ void convert_packs(const Conversion& job, std::int64_t first, std::int64_t end, T factor,
                              double* overflowed) {
  T check = 0;
  for (std::int64_t i = first; i < end; i += block_threads * Pack<T>::size) {
    Pack<T> pack = Pack<T>::load(job.in, i, end - i);
    for (T& value : pack.values) check += 0 * (value *= factor);
    pack.store({job.out.data, job.out.dtype}, i, end - i);
  }
  if (overflowed != nullptr && check != 0) *overflowed = 1;  // All who write it write the same.
}

__global__ void convert_kernel(const __grid_constant__ Table<Conversion> table, const double* factor,
                               double* overflowed) {
  const double by = factor != nullptr ? *factor : 1;
  table.with_my_piece(Pack<float>::size, [&](const Conversion& job, std::int64_t first, std::int64_t end) {
    if (by == 1 && overflowed == nullptr && job.in.data == job.out.data) return;
    job.needs_double() ? convert_packs(job, first, end, by, overflowed)
                       : convert_packs(job, first, end, static_cast<float>(by), overflowed);
  });
}

// A warp takes a block of a lean parameter's moments, and each thread holds its own elements in registers.
using Floats = Pack<float>;
static_assert(MomentBlock::size == warp_threads * Floats::size);

struct alignas(Floats::size) Codes {
  std::uint8_t values[Floats::size];
};

template <class Code>
__device__ Floats decode(const void* moment, std::int64_t first) {
  const MomentBlock& block = static_cast<const MomentBlock*>(moment)[first / MomentBlock::size];
  const Codes codes = *reinterpret_cast<const Codes*>(block.codes + first % MomentBlock::size);
  const Code code(block.largest);
  Floats pack;
  for (int i = 0; i < Floats::size; ++i) pack.values[i] = code.decode(codes.values[i]);
  return pack;
}

template <class Code>
__device__ void encode(void* moment, const Floats& pack, std::int64_t first, std::int64_t update) {
  MomentBlock& block = static_cast<MomentBlock*>(moment)[first / MomentBlock::size];
  float largest = 0;
  for (const float value : pack.values) largest = fmaxf(largest, fabsf(value));
  largest = fold_warp(largest, [](float a, float b) { return fmaxf(a, b); });
  const Code code(largest);
  Codes codes;
  for (int i = 0; i < Floats::size; ++i) codes.values[i] = code.encode(pack.values[i], first + i, update);
  *reinterpret_cast<Codes*>(block.codes + first % MomentBlock::size) = codes;
  __syncwarp();  // All have read the old one.
  if (first % MomentBlock::size == 0) block.largest = largest;
}

/// Past the end all values are zero, and stay so.
template <class Update>
__device__ void update_lean(const Parameter& p, std::int64_t first, std::int64_t end, const Update& update) {
  const bool has_blocks = p.block_length > 1;
  const bool is_curved = p.curvature != nullptr && !has_blocks;
  for (std::int64_t i = first; i - i % MomentBlock::size < end; i += block_threads * Floats::size) {
    const std::int64_t left = end - i;
    Floats weight = Floats::load({p.weight, float32}, i, left);
    const Floats gradient = Floats::load({const_cast<void*>(p.gradient), p.gradient_dtype}, i, left);
    const Floats curvature =
        is_curved ? Floats::load({const_cast<void*>(p.curvature), p.curvature_dtype}, i, left) : Floats{};
    Floats mean = p.first != nullptr ? decode<MeanCode>(p.first, i) : Floats{};
    Floats square = p.second != nullptr && !has_blocks ? decode<SquareCode>(p.second, i) : Floats{};
    if (has_blocks && left > 0) p.spread_squares(square.values, i, left < Floats::size ? left : Floats::size);
    const Operands<float> operands{weight.values, gradient.values, p.first != nullptr ? mean.values : nullptr,
                                   square.values, is_curved ? curvature.values : nullptr};
    for (int k = 0; k < Floats::size; ++k) update(operands, k);
    weight.store({p.weight, float32}, i, left);
    if (p.first != nullptr) encode<MeanCode>(p.first, mean, i, p.counts[0]);
    if (p.second != nullptr && !has_blocks) encode<SquareCode>(p.second, square, i, p.counts[0]);
  }
}

/// Lean parameters have a kernel of their own, so that the others' needs few registers.
template <class Rule, bool AnyLean>
__global__ void update_kernel(const __grid_constant__ Table<Parameter> table, const Rule rule, const StepState* step,
                              unsigned* arrivals) {
  const bool applies = step->applied != 0;
  table.with_my_piece(1, [&](const Parameter& parameter, std::int64_t first, std::int64_t end) {
    if (AnyLean && parameter.is_lean) {
      const std::int64_t own = first + threadIdx.x * (Floats::size - 1);
      if (applies) update_lean(parameter, own, end, rule.template bind<float>(parameter, *step));
      return;
    }
    if (first >= end) return;
    parameter.visit_dtype([&](auto stored) {
      const auto update = rule.template bind<decltype(stored)>(parameter, *step);
      const auto operands = parameter.operands<decltype(stored)>();
      auto* copy = static_cast<std::uint16_t*>(parameter.block_length == 1 ? parameter.copy : nullptr);
      const bool is_fp16 = parameter.copy_dtype == DType::float16;
      for (std::int64_t i = first; i < end; i += block_threads) {
        if (applies) update(operands, i);
        if (copy == nullptr) continue;
        const auto weight = static_cast<float>(operands.weight[i]);
        copy[i] = is_fp16 ? detail::Half::round(weight).bits : detail::BFloat16::round(weight).bits;
      }
    });
  });
  // Every block reads the counts, so only the last may change them.
  if (applies && arrives_last(arrivals, gridDim.x) && static_cast<int>(threadIdx.x) < table.count) {
    table.entries[threadIdx.x].count_update();
  }
}

}  // namespace

void CudaBackend::sum_squares(std::span<const Flat> tensors, double factor, double* out) {
  const std::vector<Table<Flat>> tables = make_tables(tensors);
  if (tables.size() == 1 && tables[0].blocks() == 1) {
    return launch(*this, squares_kernel, 1, block_threads, tables[0], factor, out);
  }
  std::int64_t blocks = 0;
  for (const Table<Flat>& table : tables) blocks += table.blocks();
  const std::shared_ptr<void> sums = scratch(blocks * sizeof(double));
  auto* next = static_cast<double*>(sums.get());
  for (const Table<Flat>& table : tables) {
    launch(*this, squares_kernel, table.blocks(), block_threads, table, factor, next);
    next += table.blocks();
  }
  reduce(Reducer::sum, {out, float64, {1}, {1}}, {sums.get(), float64, {blocks}, {1}}, 1);
}

void CudaBackend::convert(std::span<const Conversion> tensors, const double* factor, double* overflowed) {
  for (const Table<Conversion>& table : make_tables(tensors)) {
    launch(*this, convert_kernel, table.blocks(), block_threads, table, factor, overflowed);
  }
}

void CudaBackend::update(const UpdateRule& rule, std::span<const Parameter> parameters, const StepState* step) {
  const bool any_lean = std::ranges::any_of(parameters, &Parameter::is_lean);
  for (const Table<Parameter>& table : make_tables(parameters)) {
    std::visit(
        [&]<class Rule>(const Rule& chosen) {
          launch(*this, any_lean ? update_kernel<Rule, true> : update_kernel<Rule, false>, table.blocks(),
                 block_threads, table, chosen, step, arrivals_);
        },
        rule);
  }
  std::vector<Conversion> later;  // Neighbouring threads' blocks are not neighbours in memory.
  for (const Parameter& p : parameters) {
    if (p.copy != nullptr && p.block_length > 1) later.push_back(p.copying());
  }
  convert(later, nullptr, nullptr);
}

}  // namespace halfstep::kernels::cuda
