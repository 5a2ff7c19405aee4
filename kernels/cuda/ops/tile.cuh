// A product of small matrices inside a kernel, by one block. The operands pass through shared memory in the type of the
// arithmetic, and each thread sums two rows by four columns in registers.
#pragma once

#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {

inline constexpr int tile_rows = 32;
inline constexpr int tile_columns = 64;

template <class Stored>
struct Matrix {
  __device__ Stored& operator()(std::int64_t row, std::int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  __device__ Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }

  /// No more than `height` by `width`, from a corner on.
  __device__ Matrix part(std::int64_t row, std::int64_t column, int height, std::int64_t width) const {
    return {&(*this)(row, column), std::min<std::int64_t>(height, rows - row), std::min(width, columns - column),
            row_stride, column_stride};
  }

  Stored* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;
};

/// Shared memory for `depth` terms of each sum. The padding spreads a column over the banks.
template <class T>
struct alignas(16) Stage {
  static constexpr int depth = 256 / sizeof(T);

  T left[depth][tile_rows + 4];
  T right[depth][tile_columns + 4];
};

/// A thread's share of a matrix on its way to shared memory, with zeros beyond the matrix's edges. Neighbouring threads
/// read neighbouring memory, whichever way the matrix lies.
template <int Rows, int Columns, class Stored>
class Fetched {
 public:
  __device__ explicit Fetched(const Matrix<Stored>& from) : by_rows_(from.column_stride == 1) {
    by_rows_ ? fetch<Columns>(from) : fetch<Rows>(from.transposed());
  }

  template <class T, int Pitch>
  __device__ void put(T (&to)[Rows][Pitch]) const {
    T* first =
        by_rows_ ? &to[threadIdx.x / Columns][threadIdx.x % Columns] : &to[threadIdx.x % Rows][threadIdx.x / Rows];
    const int step = by_rows_ ? block_threads / Columns * Pitch : block_threads / Rows;
#pragma unroll
    for (int i = 0; i < count; ++i) first[i * step] = detail::convert<T>(values_[i]);
  }

 private:
  static constexpr int count = Rows * Columns / block_threads;

  template <int Width>
  __device__ void fetch(const Matrix<Stored>& from) {
    constexpr int step = block_threads / Width;
    const int row = static_cast<int>(threadIdx.x) / Width;
    const int column = static_cast<int>(threadIdx.x) % Width;
    const int rows_left = column < from.columns ? static_cast<int>(from.rows) - row : 0;
    const Stored* next = &from(row, column);
#pragma unroll
    for (int i = 0; i < count; ++i, next += step * from.row_stride)
      values_[i] = i * step < rows_left ? *next : Stored{};
  }

  bool by_rows_;
  Stored values_[count];
};

/// out = factor a b, where `out` has at most `tile_rows` rows. The whole block must call it, and then sees the result.
template <class T, class Out, class A, class B>
__device__ void multiply(Stage<T>& stage, const Matrix<Out>& out, const Matrix<A>& a, const Matrix<B>& b, T factor) {
  constexpr int depth = Stage<T>::depth;
  struct alignas(2 * sizeof(T)) Two {
    T of[2];
  };
  struct alignas(16) Four {
    T of[4];
  };
  const int row = static_cast<int>(threadIdx.x) / (tile_columns / 4) * 2;
  const int column = static_cast<int>(threadIdx.x) % (tile_columns / 4) * 4;
  for (std::int64_t first = 0; first < out.columns; first += tile_columns) {
    T sums[2][4] = {};
    for (std::int64_t k = 0; k < a.columns; k += depth) {
      const Fetched<depth, tile_rows, A> left(a.transposed().part(k, 0, depth, tile_rows));
      const Fetched<depth, tile_columns, B> right(b.part(k, first, depth, tile_columns));
      left.put(stage.left);
      right.put(stage.right);
      __syncthreads();
      const int terms = static_cast<int>(a.columns - k < depth ? a.columns - k : depth);
#pragma unroll 8
      for (int term = 0; term < terms; ++term) {
        const Two x = reinterpret_cast<const Two&>(stage.left[term][row]);
        const Four y = reinterpret_cast<const Four&>(stage.right[term][column]);
        for (int r = 0; r < 2; ++r) {
          for (int c = 0; c < 4; ++c) sums[r][c] += x.of[r] * y.of[c];
        }
      }
      __syncthreads();
    }
    for (int r = 0; r < 2; ++r) {
      for (int c = 0; c < 4; ++c) {
        if (row + r >= out.rows || first + column + c >= out.columns) continue;
        out(row + r, first + column + c) = detail::convert<Out>(factor * sums[r][c]);
      }
    }
  }
  __syncthreads();
}

}  // namespace halfstep::kernels::cuda
