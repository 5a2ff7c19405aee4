// Kernels over many tensors at once. The table of tensors travels as the kernel's argument, so a launch needs no copy,
// and each block finds its piece in it.
#include "halfstep/kernels/cuda/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

constexpr std::int64_t piece_items = 32 * block_threads;

template <class Entry>
struct Table {
  /// A kernel's arguments may take 4 KiB.
  static constexpr int capacity = 3900 / (sizeof(Entry) + sizeof(int));

  /// Calls `body(entry, first, end)` with this thread's first item in this block's piece. It steps by `block_threads`.
  template <class Body>
  __device__ void with_my_piece(const Body& body) const {
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (static_cast<int>(blockIdx.x) < end_block[middle]) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    const std::int64_t begin = (blockIdx.x - (low > 0 ? end_block[low - 1] : 0)) * piece_items;
    const std::int64_t items = entries[low].items();
    body(entries[low], begin + threadIdx.x, begin + piece_items < items ? begin + piece_items : items);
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
        table.blocks() + static_cast<int>(std::max<std::int64_t>(ceil_div(entry.items(), piece_items), 1));
    table.entries[table.count++] = entry;
  }
  return tables;
}

__global__ void squares_kernel(const __grid_constant__ Table<Flat> table, double factor, double* block_sums) {
  double sum = 0;
  table.with_my_piece([&](const Flat& tensor, std::int64_t first, std::int64_t end) {
    detail::visit_floating(tensor.dtype, [&](auto stored) {
      const auto* x = static_cast<const decltype(stored)*>(tensor.data);
      for (std::int64_t i = first; i < end; i += block_threads) {
        const double value = factor * detail::convert<double>(x[i]);
        sum += value * value;
      }
    });
  });
  sum = fold_block(sum, formula::Add());
  if (threadIdx.x == 0) block_sums[blockIdx.x] = sum;
}

__global__ void scale_kernel(const __grid_constant__ Table<Flat> table, const double* factor) {
  if (*factor == 1) return;
  table.with_my_piece([&](const Flat& tensor, std::int64_t first, std::int64_t end) {
    const auto scale_by = [&](auto by) {
      for (std::int64_t i = first; i < end; i += block_threads) static_cast<decltype(by)*>(tensor.data)[i] *= by;
    };
    tensor.dtype == DType::float64 ? scale_by(*factor) : scale_by(static_cast<float>(*factor));
  });
}

template <class Rule>
__global__ void update_kernel(const __grid_constant__ Table<Parameter> table, const Rule rule, const StepState* step) {
  if (step->applied == 0) return;
  table.with_my_piece([&](const Parameter& parameter, std::int64_t first, std::int64_t end) {
    if (first >= end) return;
    detail::visit_floating(parameter.dtype, [&](auto stored) {
      const auto update = rule.template bind<decltype(stored)>(parameter, step->clip_factor);
      for (std::int64_t i = first; i < end; i += block_threads) update(i);
    });
  });
}

/// A launch of its own, since every block of the update reads the counts.
__global__ void count_kernel(const __grid_constant__ Table<Parameter> table, const StepState* step) {
  if (step->applied != 0) table.entries[threadIdx.x].count_update();
}

}  // namespace

void CudaBackend::sum_squares(std::span<const Flat> tensors, double factor, double* out) {
  const std::vector<Table<Flat>> tables = make_tables(tensors);
  if (tables.size() == 1 && tables[0].blocks() == 1) {
    return launch(*this, squares_kernel, 1, block_threads, tables[0], factor, out);
  }
  std::int64_t blocks = 0;
  for (const Table<Flat>& table : tables) blocks += table.blocks();
  const std::shared_ptr<void> sums = scratch_(blocks * sizeof(double));
  auto* next = static_cast<double*>(sums.get());
  for (const Table<Flat>& table : tables) {
    launch(*this, squares_kernel, table.blocks(), block_threads, table, factor, next);
    next += table.blocks();
  }
  reduce(Reducer::sum, {out, float64, {1}, {1}}, {sums.get(), float64, {blocks}, {1}}, 1);
}

void CudaBackend::scale(std::span<const Flat> tensors, const double* factor) {
  for (const Table<Flat>& table : make_tables(tensors)) {
    launch(*this, scale_kernel, table.blocks(), block_threads, table, factor);
  }
}

void CudaBackend::update(const UpdateRule& rule, std::span<const Parameter> parameters, const StepState* step) {
  for (const Table<Parameter>& table : make_tables(parameters)) {
    std::visit(
        [&]<class Rule>(const Rule& chosen) {
          launch(*this, update_kernel<Rule>, table.blocks(), block_threads, table, chosen, step);
        },
        rule);
    launch(*this, count_kernel, 1, table.count, table, step);
  }
}

}  // namespace halfstep::kernels::cuda
