// The three steps of shared/batch_norm.h, on blocks of rows that stay in the cache.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu {
namespace {

template <class Pass, class T>
class BatchNormKernel {
 public:
  explicit BatchNormKernel(const BatchNorm& job)
      : job_(job),
        channels_(job.channels),
        block_rows_(std::clamp<std::int64_t>(4096 / channels_, 8, 64)),
        blocks_(ceil_div(job.rows, block_rows_)) {}

  void run() const {
    const bool needs_sums = job_.training || job_.order > 0;
    const std::int64_t parts = needs_sums ? std::min<std::int64_t>(ceil_div(blocks_, 4), 64) : 0;
    std::vector<double> partial(parts * Pass::sums * channels_);
    std::vector<T> centres(channels_);
    for (std::int64_t c = 0; c < channels_; ++c) centres[c] = Pass::centre(job_, c);
    // The parts depend on the shape alone, so the sums do not depend on the number of threads.
    parallel_for(parts, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t part = begin; part < end; ++part) {
        sum_blocks(blocks_ * part / parts, blocks_ * (part + 1) / parts, centres.data(),
                   &partial[part * Pass::sums * channels_]);
      }
    });

    std::vector<T> table(Pass::coefficients * channels_);
    for (std::int64_t c = 0; c < channels_; ++c) {
      double totals[Pass::sums] = {};
      for (std::int64_t row = 0; row < parts * Pass::sums; ++row) {
        totals[row % Pass::sums] += partial[row * channels_ + c];
      }
      Pass::solve(job_, c, totals, table.data());
    }

    parallel_for(blocks_, 4, [&](std::int64_t begin, std::int64_t end) { combine_blocks(begin, end, table.data()); });
  }

 private:
  struct Block {
    std::int64_t offset;
    std::int64_t rows;
    const T* x;
    const T* g;
    const T* u;
    const T* gate;
  };

  std::int64_t block_size() const { return block_rows_ * channels_; }

  /// `buffers` has room for four blocks.
  Block read_block(std::int64_t block, T* buffers) const {
    const std::int64_t offset = block * block_size();
    const std::int64_t rows = std::min(block_rows_, job_.rows - block * block_rows_);
    std::array<const T*, 3> values{};
    for (int i = 0; i < 3; ++i) {
      values[i] =
          i < Pass::inputs
              ? StridedRun(job_.inputs[i], job_.dtype).from(offset).read(rows * channels_, buffers + i * block_size())
              : values[0];
    }
    if (job_.gate == nullptr) return {offset, rows, values[0], values[1], values[2], values[0]};
    const T* gate = StridedRun(job_.gate, job_.dtype).from(offset).read(rows * channels_, buffers + 3 * block_size());
    T* gated = buffers + block_size();
    vector_for(0, rows * channels_, [=, g = values[1]](std::int64_t i) { gated[i] = formula::Gate()(g[i], gate[i]); });
    return {offset, rows, values[0], gated, values[2], gate};
  }

  /// Keeps the memory busy during the arithmetic, by asking for a row of the next block.
  void prefetch_next(const Block& block, std::int64_t row) const {
    for (const void* input : {job_.inputs[0], job_.inputs[1], job_.inputs[2], job_.gate, job_.addend}) {
      if (input != nullptr) StridedRun(input, job_.dtype).from(block.offset + block_size() + row).prefetch(channels_);
    }
  }

  // A block's few rows are summed in T, and the blocks in double.
  void sum_blocks(std::int64_t begin, std::int64_t end, const T* centres, double* totals) const {
    const Workspace<T> buffers(4 * block_size());
    std::vector<T> block_sums(Pass::sums * channels_);
    for (std::int64_t index = begin; index < end; ++index) {
      vectorised([=, this, block = read_block(index, buffers.data()), sums = block_sums.data(), channels = channels_] {
        for (std::int64_t row = 0; row < block.rows * channels; row += channels) {
          prefetch_next(block, row);
          HALFSTEP_INDEPENDENT
          for (std::int64_t c = 0; c < channels; ++c) {
            const T d = block.x[row + c] - centres[c];
            const T g = block.g[row + c];
            const T u = block.u[row + c];
#pragma GCC unroll 5
            for (int k = 0; k < Pass::sums; ++k) sums[k * channels + c] += Pass::term(k, d, g, u);
          }
        }
        for (std::int64_t i = 0; i < Pass::sums * channels; ++i) totals[i] += std::exchange(sums[i], 0);
      });
    }
  }

  void combine_blocks(std::int64_t begin, std::int64_t end, const T* table) const {
    const Workspace<T> buffers(6 * block_size());
    for (std::int64_t index = begin; index < end; ++index) {
      const Block block = read_block(index, buffers.data());
      for (int j = 0; j < Pass::outputs; ++j) {
        const StridedRun result = StridedRun(job_.outputs[j], job_.dtype).from(block.offset);
        T* out = result.target(buffers.data() + 4 * block_size());
        vectorised([=, this, mean = static_cast<const T*>(job_.mean), channels = channels_] {
          for (std::int64_t row = 0; row < block.rows * channels; row += channels) {
            prefetch_next(block, row);
            HALFSTEP_INDEPENDENT
            for (std::int64_t c = 0; c < channels; ++c) {
              const std::int64_t i = row + c;
              out[i] = Pass::combine(j, table + c, channels, block.x[i] - mean[c], block.g[i], block.u[i]);
            }
          }
        });
        if (Pass::has_tail(j)) apply_tail(block, out, buffers.data() + 5 * block_size());
        result.write<T>(block.rows * channels_, out);
      }
      if (job_.order == 1 && job_.outputs[1] != nullptr) {
        StridedRun(job_.outputs[1], job_.dtype).from(block.offset).write(block.rows * channels_, block.g);
      }
    }
  }

  void apply_tail(const Block& block, T* out, T* buffer) const {
    const std::int64_t count = block.rows * channels_;
    if (job_.addend != nullptr) {
      const T* addend = StridedRun(job_.addend, job_.dtype).from(block.offset).read(count, buffer);
      vector_for(0, count, [=](std::int64_t i) { out[i] += addend[i]; });
    }
    if (job_.rectifies) {
      vector_for(0, count,
                 [=, gate = block.gate](std::int64_t i) { out[i] = Pass::through_tail(true, out[i], gate[i]); });
    }
  }

  const BatchNorm& job_;
  std::int64_t channels_;
  std::int64_t block_rows_;
  std::int64_t blocks_;
};

}  // namespace

void CpuBackend::batch_norm(const BatchNorm& job) {
  visit_pass(
      job, [&](auto pass, auto stored) { BatchNormKernel<decltype(pass), detail::Wide<decltype(stored)>>(job).run(); });
}

void CpuBackend::track(const RunningStatistics& job) {
  for (std::int64_t c = 0; c < job.channels; ++c) {
    if (!job.is_fit(c)) return;
  }
  for (std::int64_t c = 0; c < job.channels; ++c) job.update(c);
}

}  // namespace halfstep::kernels::cpu
