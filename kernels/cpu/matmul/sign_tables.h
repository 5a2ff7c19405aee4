// Matmuls with signs, from tables in the first cache. An entry holds one signed sum for each of many rows of a, so a
// column of b chooses whole vectors by their address.
#pragma once

#include <cmath>

#include "halfstep/kernels/cpu/matmul/micro_kernel.h"
#include "halfstep/kernels/cpu/matmul/pack.h"
#include "halfstep/kernels/cpu/simd/prefetcher.h"
#include "halfstep/kernels/cpu/simd/store_sums.h"

namespace halfstep::kernels::cpu::sign_tables {

inline constexpr std::int64_t group_size = 4;
inline constexpr std::int64_t choices = 1 << group_size;
// A tile of the result takes a block of b at a time, whose tables then fill half of the first cache.
inline constexpr std::int64_t groups = 8;
inline constexpr std::int64_t block_depth = groups * group_size;
inline constexpr std::int64_t tile_rows = 32;
inline constexpr std::int64_t tile_columns = 1024;

/// A block of b. A group's four signs, with 1 for a minus, make a choice. It is kept as its place in the tables.
struct SignBlock {
  static constexpr std::int64_t rows = block_depth;
  static constexpr std::int64_t columns = tile_columns;

  /// There is a column to spare, since each one's places are read a turn early.
  std::uint16_t places[tile_columns + 1][groups];

  /// Returns false if an element has another magnitude.
  template <Isa Set>
  bool pack(const Matrix& b, float magnitude) {
    using Bits = std::uint32_t;
    alignas(64) float values[tile_columns];
    alignas(64) Bits minuses[tile_columns + 1] = {};
    const bool by_rows = b.column_stride == 1;
    const Matrix lines = by_rows ? b : b.transposed();
    const auto count = static_cast<Bits>(lines.columns);
    Bits others = 0;
    for (std::int64_t line = 0; line < lines.rows; ++line) {
      if (!by_rows) prefetch_row(lines, line + 8);
      read_row<Set>(values, lines.row(line), count);
      for (Bits i = 0; i < count; ++i) others |= Bits{std::abs(values[i]) != magnitude};
      for (Bits i = 0; by_rows && i < count; ++i) minuses[i] |= Bits{values[i] < 0} << line;
      for (Bits i = 0; !by_rows && i < count; ++i) minuses[line] |= Bits{values[i] < 0} << i;
    }
    for (int c = 0; c <= b.columns; ++c) {
      for (int group = 0; group < groups; ++group) {
        places[c][group] = (group * choices + (minuses[c] >> group * group_size) % choices) * tile_rows;
      }
    }
    return others == 0;
  }
};

template <Isa Set>
class SignTile {
 public:
  static constexpr std::int64_t rows = tile_rows;

  void multiply(const Matmul& p, const SignBlock* blocks, float magnitude) {
    std::fill_n(sums_[0], p.out.columns * tile_rows, 0.0F);
    for (std::int64_t k = 0; k < p.a.columns; k += packed_depth) {
      const Matrix a = p.a.block(0, k, tile_rows, packed_depth);
      pack_columns(a);
      Prefetcher next(p.a.block(0, k + a.columns, tile_rows, packed_depth));
      for (std::int64_t first = 0; first < a.columns; first += block_depth, ++blocks) {
        tabulate(first, magnitude);
        for (std::int64_t left = 0; left < p.out.columns; left += stretch) {
          next.fetch(8);
          add_choices(*blocks, left, std::min(left + stretch, p.out.columns));
        }
      }
    }
    store_sums<Set>(p, {sums_, float32, p.out.rows, p.out.columns, 1, tile_rows});
  }

 private:
  using Vectors = MicroKernel<float, Set, 1, 1>;
  using Vector = typename Vectors::Vector;
  static constexpr std::int64_t lanes = Vectors::lanes;
  /// So much of a is transposed at once, in pieces a cache line wide.
  static constexpr std::int64_t packed_depth = 2 * block_depth;
  static constexpr std::int64_t width = 16;
  /// Columns between two requests for what is packed next.
  static constexpr std::int64_t stretch = 64;

  void pack_columns(const Matrix& a) {
    if (a.rows < tile_rows || a.columns < packed_depth) std::memset(columns_, 0, sizeof columns_);
    for (std::int64_t top = 0; top < a.rows; top += width) {
      pack<Set, width>(columns_[top / width][0], a.block(top, 0, width, a.columns).transposed());
    }
  }

  /// Each column of a doubles its group's table: every sum so far, with the column added and with it subtracted.
  void tabulate(std::int64_t first, float magnitude) {
    for (std::int64_t group = 0; group < groups; ++group) {
      for (std::int64_t r = 0; r < tile_rows; r += lanes) {
        Vector sums[choices] = {};
#pragma GCC unroll 4
        for (int bit = 0; bit < group_size; ++bit) {
          const float* column = columns_[r / width][first + group * group_size + bit];
          const Vector term = magnitude * Vectors::vector_at(column + r % width);
          const int filled = 1 << bit;
#pragma GCC unroll 8
          for (int choice = 0; choice < filled; ++choice) {
            sums[filled + choice] = sums[choice] - term;
            sums[choice] += term;
          }
        }
#pragma GCC unroll 16
        for (int choice = 0; choice < choices; ++choice) Vectors::vector_at(tables_[group][choice] + r) = sums[choice];
      }
    }
  }

  void add_choices(const SignBlock& block, std::int64_t begin, std::int64_t end) {
    const float* chosen[groups];
    for (std::int64_t group = 0; group < groups; ++group) chosen[group] = tables_[0][0] + block.places[begin][group];
    for (std::int64_t c = begin; c < end; ++c) {
      Vector held[tile_rows / lanes];
#pragma GCC unroll 8
      for (std::int64_t group = 0; group < groups; ++group) {
        asm("" : "+r"(chosen[group]));  // Keeps the address in one register, as in sparse_matmul.cpp.
#pragma GCC unroll 8
        for (std::int64_t v = 0; v < tile_rows / lanes; ++v) {
          const Vector term = Vectors::vector_at(chosen[group] + v * lanes);
          held[v] = group == 0 ? term : held[v] + term;
        }
        chosen[group] = tables_[0][0] + block.places[c + 1][group];
      }
#pragma GCC unroll 8
      for (std::int64_t v = 0; v < tile_rows / lanes; ++v) Vectors::vector_at(sums_[c] + v * lanes) += held[v];
    }
  }

  /// Some columns of a. What lies outside it counts as 0.
  alignas(64) float columns_[tile_rows / width][packed_depth][width];
  alignas(64) float tables_[groups][choices][tile_rows];
  /// The tile, transposed.
  alignas(64) float sums_[tile_columns][tile_rows];
};

}  // namespace halfstep::kernels::cpu::sign_tables
