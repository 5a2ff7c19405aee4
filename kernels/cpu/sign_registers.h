// Products with signs, from tables in AVX-512's registers. Two of them hold the 32 signed sums of five elements of a
// row of a, and one permutation chooses among those for 16 columns of b.
#pragma once

#include <immintrin.h>

#include <cmath>

#include "halfstep/kernels/cpu/pack.h"
#include "halfstep/kernels/cpu/store_sums.h"

namespace halfstep::kernels::cpu::sign_registers {

inline constexpr int group_size = 5;
inline constexpr int choices = 1 << group_size;
inline constexpr int groups = 32;
inline constexpr int lanes = 16;
// The sums of a strip of rows and a panel of columns stay in registers.
inline constexpr int strip_rows = 4;
inline constexpr int vectors = 4;
inline constexpr std::int64_t panel_columns = std::int64_t{vectors} * lanes;

/// A block of b. A group's five signs, with 1 for a minus, make a choice.
struct SignBlock {
  static constexpr std::int64_t rows = std::int64_t{groups} * group_size;
  static constexpr std::int64_t columns = 512;

  alignas(64) std::uint32_t chosen[columns / panel_columns][groups][panel_columns];

  /// Returns false if an element has another magnitude.
  template <Isa Set>
  bool pack(const Matrix& b, float magnitude) {
    std::memset(chosen, 0, sizeof chosen);
    std::int64_t matches = 0;
    for (std::int64_t left = 0; left < b.columns; left += panel_columns) {
      alignas(64) float values[vectors * rows][lanes];
      const Matrix panel = b.block(0, left, rows, panel_columns);
      cpu::pack<Set, lanes>(values[0], panel);
      std::uint32_t counts[lanes] = {};
      for (std::int64_t v = 0; v * lanes < panel.columns; ++v) {
        for (int k = 0, depth = static_cast<int>(b.rows); k < depth; ++k) {
          std::uint32_t* bits = chosen[left / panel_columns][k / group_size] + v * lanes;
          const float* row = values[v * depth + k];
#pragma GCC unroll 1
          for (int c = 0; c < lanes; ++c) {
            counts[c] += std::uint32_t{std::abs(row[c]) == magnitude};
            bits[c] |= std::uint32_t{row[c] < 0} << k % group_size;
          }
        }
      }
      for (const std::uint32_t count : counts) matches += count;
    }
    return matches == b.rows * b.columns;
  }
};

class SignTile {
 public:
  using Block = SignBlock;
  static constexpr std::int64_t rows = 64;

  [[gnu::target("avx512f")]] void multiply(const Product& p, const SignBlock* blocks, float magnitude) {
    std::memset(sums_, 0, sizeof sums_);
    for (std::int64_t k = 0; k < p.a.columns; k += SignBlock::rows, ++blocks) {
      for (std::int64_t top = 0; top < p.a.rows; top += strip_rows) {
        const Matrix a = p.a.block(0, k, rows, SignBlock::rows);
        tabulate(a.block(top, 0, strip_rows, a.columns), magnitude);
        for (std::int64_t left = 0; left < p.out.columns; left += panel_columns) {
          // What is read next, and at last the result's place, come into the cache meanwhile.
          const std::int64_t row = top + left / panel_columns;
          if (row < std::min(top + strip_rows, a.rows)) {
            const bool is_last = k + a.columns == p.a.columns;
            is_last ? prefetch_row(p.out, row) : a.row(row).from(a.columns).prefetch(a.columns);
          }
          add_choices(sums_[top] + left, blocks->chosen[left / panel_columns][0], ceil_div(a.columns, group_size));
        }
      }
    }
    store_sums<Isa::avx512>(p, {sums_, float32, p.out.rows, p.out.columns, sums_stride});
  }

 private:
  /// Rows a power of two apart would fight over the same places in the cache.
  static constexpr std::int64_t sums_stride = SignBlock::columns + lanes;

  [[gnu::target("avx512f")]] void tabulate(const Matrix& a, float magnitude) {
    alignas(64) float values[strip_rows][SignBlock::rows] = {};
    for (std::int64_t r = 0; r < a.rows; ++r) {
      a.row(r).from(strip_rows * a.row_stride).prefetch(a.columns);
      read_row<Isa::avx512>(values[r], a.row(r), a.columns);
    }
    // Lane i of a table's half is for the choice whose low bits are those of i.
    constexpr __mmask16 minuses[group_size] = {0xaaaa, 0xcccc, 0xf0f0, 0xff00, 0};
    __m512 factors[group_size];
    for (int bit = 0; bit < group_size; ++bit) {
      factors[bit] = _mm512_mask_blend_ps(minuses[bit], _mm512_set1_ps(magnitude), _mm512_set1_ps(-magnitude));
    }
    for (std::int64_t group = 0; group * group_size < a.columns; ++group) {
      for (int r = 0; r < strip_rows; ++r) {
        const float* terms = values[r] + group * group_size;
        const __m512 sums =
            terms[0] * factors[0] + terms[1] * factors[1] + terms[2] * factors[2] + terms[3] * factors[3];
        _mm512_store_ps(tables_[group][r], sums + terms[4] * factors[4]);
        _mm512_store_ps(tables_[group][r] + lanes, sums - terms[4] * factors[4]);
      }
    }
  }

  [[gnu::target("avx512f")]] void add_choices(float* sums, const std::uint32_t* chosen, std::int64_t count) const {
    __m512 held[strip_rows][vectors] = {};
    for (std::int64_t group = 0; group < count; ++group, chosen += panel_columns) {
#pragma GCC unroll 16
      for (std::int64_t i = 0; i < strip_rows * vectors; ++i) {
        const float* table = tables_[group][i / vectors];
        held[i / vectors][i % vectors] += _mm512_permutex2var_ps(
            _mm512_load_ps(table), _mm512_load_si512(chosen + i % vectors * lanes), _mm512_load_ps(table + lanes));
      }
    }
#pragma GCC unroll 16
    for (std::int64_t i = 0; i < strip_rows * vectors; ++i) {
      float* place = sums + i / vectors * sums_stride + i % vectors * lanes;
      _mm512_store_ps(place, _mm512_load_ps(place) + held[i / vectors][i % vectors]);
    }
  }

  alignas(64) float tables_[groups][strip_rows][choices];
  alignas(64) float sums_[rows][sums_stride];
};

}  // namespace halfstep::kernels::cpu::sign_registers
