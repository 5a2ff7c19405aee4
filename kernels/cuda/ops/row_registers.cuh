// A team for the kernels of shared/rows/row_wise.h that reads each row once, and holds it in its threads' registers.
// It is a line of the block, along x. The block's other lines take other rows.
#pragma once

#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {

/// Each thread has `Slots` of a row's values, in packs.
template <int Slots>
struct InRegisters {
  template <class T>
  class Team {
   public:
    struct Values {
      __device__ T operator[](std::int64_t slot) const { return packs[slot / size].values[slot % size]; }

      Pack<T> packs[Slots / Pack<T>::size];
    };

    __device__ explicit Team(std::int64_t width) : width_(static_cast<int>(width)) {}

    /// A line that has no row left repeats the last, to keep the block's barriers, and writes nothing.
    __device__ void set_idle(bool is_idle) { is_idle_ = is_idle; }

    __device__ static int column(std::int64_t slot) {
      return static_cast<int>((slot / size * blockDim.x + threadIdx.x) * size + slot % size);
    }

    __device__ Values read(const Rows& rows, std::int64_t row) const {
      Values values;
#pragma unroll
      for (int slot = 0; slot < Slots; slot += size) {
        values.packs[slot / size] = Pack<T>::load(rows, row * width_ + column(slot), width_ - column(slot));
      }
      return values;
    }

    template <class F>
    __device__ Values exp(const F& f) const {
      return each([&](std::int64_t slot) { return std::exp(f(slot)); });
    }
    template <class F>
    __device__ T sum(const F& f) const {
      return fold(T(0), formula::Add(), f);
    }
    /// A NaN that it misses still spoils the row's sum.
    template <class F>
    __device__ T max(const F& f) const {
      return fold(T(-INFINITY), [](T a, T b) { return fmaxf(a, b); }, f);
    }

    template <class F>
    __device__ void write(const Rows& rows, std::int64_t row, const F& f) const {
      if (is_idle_) return;
      const Values values = each(f);
#pragma unroll
      for (int slot = 0; slot < Slots; slot += size) {
        values.packs[slot / size].store(rows, row * width_ + column(slot), width_ - column(slot));
      }
    }

    __device__ void put(const Rows& rows, std::int64_t row, T value) const {
      if (threadIdx.x == 0 && !is_idle_) detail::store(rows.data, rows.dtype, row, value);
    }

    template <class F>
    __device__ void add_down(const Rows& /*rows*/, std::int64_t /*row*/, const F& f) {
      if (!is_idle_) down_ = each([&](std::int64_t slot) { return down_[slot] + f(slot); });
    }

    /// Sums what all teams were given by `add_down`. Each block leaves its own in a row of `parts`, and the last to
    /// finish adds those.
    __device__ void finish_down(const Rows& out, const Rows& parts, unsigned* arrivals) {
      write_sum_of_lines(parts, blockIdx.x);
      __threadfence();
      __syncthreads();
      const bool is_first = threadIdx.x == 0 && threadIdx.y == 0;
      if (__syncthreads_or(is_first && atomicInc(arrivals, gridDim.x - 1) == gridDim.x - 1) == 0) return;
      __threadfence();
      down_ = {};
      for (unsigned part = threadIdx.y; part < gridDim.x; part += blockDim.y) {
        const T* from = static_cast<const T*>(parts.data) + std::int64_t{part} * width_;
        down_ = each(
            [&](std::int64_t slot) { return down_[slot] + (column(slot) < width_ ? __ldcg(from + column(slot)) : 0); });
      }
      write_sum_of_lines(out, 0);
    }

   private:
    static constexpr int size = Pack<T>::size;

    template <class F>
    __device__ static Values each(const F& f) {
      Values values;
#pragma unroll
      for (int slot = 0; slot < Slots; ++slot) values.packs[slot / size].values[slot % size] = f(slot);
      return values;
    }

    template <class Combine, class F>
    __device__ T fold(T total, Combine combine, const F& f) const {
#pragma unroll
      for (int slot = 0; slot < Slots; ++slot) total = column(slot) < width_ ? combine(total, f(slot)) : total;
      total = fold_warp(total, combine);
      if (blockDim.x == warp_threads) return total;
      __shared__ T of_warp[32];
      const unsigned warps = blockDim.x / warp_threads;
      T* own = of_warp + threadIdx.y * warps;
      __syncthreads();  // An earlier fold may still be reading.
      if (threadIdx.x % warp_threads == 0) own[threadIdx.x / warp_threads] = total;
      __syncthreads();
      total = own[0];
      for (unsigned warp = 1; warp < warps; ++warp) total = combine(total, own[warp]);
      return total;
    }

    __device__ void write_sum_of_lines(const Rows& rows, std::int64_t row) {
      __shared__ T of_thread[Slots][most_summing_threads];
      __syncthreads();
#pragma unroll
      for (int slot = 0; slot < Slots; ++slot) of_thread[slot][threadIdx.y * blockDim.x + threadIdx.x] = down_[slot];
      __syncthreads();
      is_idle_ = threadIdx.y > 0;
      write(rows, row, [&](std::int64_t slot) {
        T total = 0;
        for (unsigned line = 0; line < blockDim.y; ++line) total += of_thread[slot][line * blockDim.x + threadIdx.x];
        return total;
      });
    }

    int width_;
    bool is_idle_ = false;
    Values down_ = {};
  };

  static constexpr int most_summing_threads = 512;
};

}  // namespace halfstep::kernels::cuda
