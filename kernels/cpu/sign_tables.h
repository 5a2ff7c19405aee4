// Products with signs, from tables in the first cache. An entry holds one signed sum for each of many rows of a, so a
// column of b chooses whole vectors by their address.
#pragma once

#include <cmath>

#include "halfstep/kernels/cpu/pack.h"
#include "halfstep/kernels/cpu/store_sums.h"
#include "halfstep/kernels/cpu/strip.h"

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

  std::uint16_t places[groups][tile_columns];

  /// Returns false if an element has another magnitude.
  template <Isa Set>
  bool pack(const Matrix& b, float magnitude) {
    using Bits = std::uint32_t;
    alignas(64) float values[tile_columns];
    alignas(64) Bits minuses[tile_columns] = {};
    const bool by_rows = b.column_stride == 1;
    const Matrix lines = by_rows ? b : b.transposed();
    const auto count = static_cast<Bits>(lines.columns);
    Bits others = 0;
    for (std::int64_t line = 0; line < lines.rows; ++line) {
      read_row<Set>(values, lines.row(line), count);
      for (Bits i = 0; i < count; ++i) others |= Bits{std::abs(values[i]) != magnitude};
      for (Bits i = 0; by_rows && i < count; ++i) minuses[i] |= Bits{values[i] < 0} << line;
      for (Bits i = 0; !by_rows && i < count; ++i) minuses[line] |= Bits{values[i] < 0} << i;
    }
    for (int group = 0; group < groups; ++group) {
      for (int c = 0; c < b.columns; ++c) {
        places[group][c] = (group * choices + (minuses[c] >> group * group_size) % choices) * tile_rows;
      }
    }
    return others == 0;
  }
};

template <Isa Set>
class SignTile {
 public:
  using Block = SignBlock;
  static constexpr std::int64_t rows = tile_rows;

  void multiply(const Product& p, const SignBlock* blocks, float magnitude) {
    std::fill_n(sums_[0], p.out.columns * tile_rows, 0.0F);
    for (std::int64_t k = 0; k < p.a.columns; k += block_depth) {
      if (k % pixel_lanes == 0) {
        const Matrix a = p.a.block(0, k, tile_rows, pixel_lanes);
        for (std::int64_t r = 0; r < a.rows; ++r) a.row(r).from(pixel_lanes).prefetch(pixel_lanes);
        pack<Set, tile_rows>(columns_[0], a.transposed());
        std::fill(columns_[0] + a.columns * tile_rows, columns_[0] + pixel_lanes * tile_rows, 0.0F);
      }
      tabulate(k % pixel_lanes, magnitude);
      add_choices(blocks[k / block_depth], p.out.columns);
    }
    store_sums<Set>(p, {sums_, float32, p.out.rows, p.out.columns, 1, tile_rows});
  }

 private:
  using Vectors = Strip<float, Set, 1, 1>;
  static constexpr std::int64_t lanes = Vectors::lanes;

  /// Each column of a doubles its group's table: every sum so far, with the column added and with it subtracted.
  void tabulate(std::int64_t first, float magnitude) {
    for (std::int64_t group = 0; group < groups; ++group) {
      auto& table = tables_[group];
      std::fill_n(table[0], tile_rows, 0.0F);
      for (std::int64_t bit = 0; bit < group_size; ++bit) {
        alignas(64) float column[tile_rows];
        for (std::int64_t r = 0; r < tile_rows; ++r) {
          column[r] = magnitude * columns_[first + group * group_size + bit][r];
        }
        for (std::int64_t choice = 0; choice < 1 << bit; ++choice) {
          for (std::int64_t r = 0; r < tile_rows; r += lanes) {
            auto& sum = Vectors::vector_at(table[choice] + r);
            Vectors::vector_at(table[choice + (1 << bit)] + r) = sum - Vectors::vector_at(column + r);
            sum += Vectors::vector_at(column + r);
          }
        }
      }
    }
  }

  void add_choices(const SignBlock& block, std::int64_t columns) {
    for (std::int64_t c = 0; c < columns; ++c) {
      const float* chosen[groups];
      for (std::int64_t group = 0; group < groups; ++group) {
        chosen[group] = tables_[0][0] + block.places[group][c];
        asm("" : "+r"(chosen[group]));  // Keeps the address in one register, as in sparse_product.cpp.
      }
#pragma GCC unroll 8
      for (std::int64_t r = 0; r < tile_rows; r += lanes) {
        const auto at = [&](int group) -> const typename Vectors::Vector& {
          return Vectors::vector_at(chosen[group] + r);
        };
        Vectors::vector_at(sums_[c] + r) += (at(0) + at(1) + at(2) + at(3)) + (at(4) + at(5) + at(6) + at(7));
      }
    }
  }

  /// Some columns of a. What lies outside it counts as 0.
  alignas(64) float columns_[pixel_lanes][tile_rows];
  alignas(64) float tables_[groups][choices][tile_rows];
  /// The tile, transposed.
  alignas(64) float sums_[tile_columns][tile_rows];
};

}  // namespace halfstep::kernels::cpu::sign_tables
