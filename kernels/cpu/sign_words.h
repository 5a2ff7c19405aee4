// Products with a probe's signs, from tables of 16-bit integers. A register holds two tables of 16, in its even and odd
// words. One permutation chooses from both for 16 columns of b, and one multiply-add of pairs gives the choices a fifth
// sign and adds them up. So two instructions do the work of ten multiply-adds.
//
// A stretch of a row of a is first rounded to whole multiples of a power of two, the least that keeps the tables in
// range. All further arithmetic on it is exact.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>

#include "halfstep/kernels/cpu/fetcher.h"
#include "halfstep/kernels/cpu/pack.h"
#include "halfstep/kernels/cpu/store_sums.h"

namespace halfstep::kernels::cpu::sign_words {

/// Group g has elements g, g + groups, and so on, of a stretch. Groups 2 p and 2 p + 1 share a register.
inline constexpr int group_size = 5;
inline constexpr int groups = 52;
inline constexpr int pairs = groups / 2;
inline constexpr int lanes = 16;
// The sums of a strip of rows and a panel of columns stay in registers.
inline constexpr std::int64_t strip_rows = 12;
inline constexpr int vectors = 2;
inline constexpr std::int64_t panel_columns = std::int64_t{vectors} * lanes;

/// A block of b. A group's last sign is its factor. The lowest bit of its choice says whether the group is odd, and the
/// next four which other signs differ from the last.
struct SignBlock {
  static constexpr std::int64_t rows = 256;
  static constexpr std::int64_t columns = 512;

  /// Each has a word for the even group and one for the odd.
  struct Pair {
    alignas(64) std::uint32_t choices[panel_columns];
    alignas(64) std::uint32_t factors[panel_columns];
  };
  Pair panels[columns / panel_columns][pairs];

  /// Returns false if an element has another magnitude.
  template <Isa Set>
  bool pack(const Matrix& b, float magnitude) {
    std::int64_t matches = 0;
    for (std::int64_t left = 0; left < b.columns; left += panel_columns) {
      alignas(64) float values[group_size * groups][panel_columns];
      cpu::pack<Set, panel_columns>(values[0], b.block(0, left, rows, panel_columns));
      std::memset(values[b.rows], 0, sizeof values - b.rows * sizeof values[0]);
      std::uint32_t counts[panel_columns] = {};
      for (int p = 0; p < pairs; ++p) {
        Pair& pair = panels[left / panel_columns][p];
#pragma GCC unroll 1
        for (int c = 0; c < panel_columns; ++c) {
          std::uint32_t minuses[group_size];
#pragma GCC unroll 5
          for (int i = 0; i < group_size; ++i) {
            const float even = values[i * groups + 2 * p][c];
            const float odd = values[i * groups + 2 * p + 1][c];
            counts[c] += std::uint32_t{std::abs(even) == magnitude} + std::uint32_t{std::abs(odd) == magnitude};
            minuses[i] = std::bit_cast<std::uint32_t>(even) >> 31 | std::bit_cast<std::uint32_t>(odd) >> 31 << 16;
          }
          const std::uint32_t last = minuses[4];
          pair.choices[c] = 0x10000 | (minuses[0] ^ last) << 1 | (minuses[1] ^ last) << 2 | (minuses[2] ^ last) << 3 |
                            (minuses[3] ^ last) << 4;
          pair.factors[c] = 0x10001 | last * 0xffff;  // 1 or -1 in each word.
        }
      }
      for (const std::uint32_t count : counts) matches += count;
    }
    return matches == b.rows * b.columns;
  }
};

/// A stretch of a row of a, as whole multiples of `unit`.
struct Stretch {
  /// The loops over groups, and over all elements, run on to the end of a vector.
  static constexpr int padded_groups = 64;
  static constexpr int padded_size = 288;

  /// Returns false if integers cannot stand for the values, as when one is not finite.
  [[gnu::target("avx512f,avx512bw")]] bool read(const Line& row, std::int64_t count) {
    alignas(64) float values[padded_size];
    read_row<Isa::avx512>(values, row, count);
    std::fill(values + count, values + padded_size, 0.0F);
    std::int32_t largest = 0;  // Read as integers, positive floats keep their order, and NaN comes last.
    for (int g = 0; g < padded_groups; ++g) {
      float sum = 0;
      for (int i = 0; i < group_size; ++i) sum += std::abs(values[i * groups + g]);
      largest = std::max(largest, std::bit_cast<std::int32_t>(sum));
    }
    const float bound = largest == 0 ? 1 : std::bit_cast<float>(largest) * 1.001F;  // Rounding may add a little.
    if (!(bound > 0x1p-100F && bound < 0x1p100F)) return false;
    // The bound's leading bit is worth 2^14 units.
    unit = std::bit_cast<float>(std::bit_cast<std::int32_t>(bound) & 0x7f800000) * 0x1p-14F;

    for (int i = 0; i < padded_size; i += lanes) {
      const __m512i whole = _mm512_cvtps_epi32(_mm512_load_ps(values + i) * (1 / unit));
      _mm256_store_si256(reinterpret_cast<__m256i*>(terms + i), _mm512_cvtepi32_epi16(whole));
    }
    for (int g = 0; g < padded_groups; ++g) {
      totals[g] = 0;
      for (int i = 0; i < group_size; ++i) totals[g] = static_cast<std::int16_t>(totals[g] + terms[i * groups + g]);
    }
    for (std::int16_t& term : terms) term = static_cast<std::int16_t>(2 * term);
    return true;
  }

  /// An entry is its group's total, less twice each element whose sign differs. Wrapping round on the way does no harm.
  [[gnu::target("avx512f,avx512bw")]] __m512i table(std::int64_t pair) const {
    constexpr __mmask32 differs[] = {0xcccccccc, 0xf0f0f0f0, 0xff00ff00, 0xffff0000};
    __m512i entries = _mm512_broadcastd_epi32(_mm_loadu_si32(totals + 2 * pair));
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < group_size - 1; ++i) {
      const __m512i both = _mm512_broadcastd_epi32(_mm_loadu_si32(terms + i * groups + 2 * pair));
      entries = _mm512_mask_sub_epi16(entries, differs[i], entries, both);
    }
    return entries;
  }

  float unit;
  alignas(64) std::int16_t totals[padded_groups];
  alignas(64) std::int16_t terms[padded_size];  ///< Twice the elements.
};

class SignTile {
 public:
  using Block = SignBlock;
  static constexpr std::int64_t rows = 48;

  [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"), gnu::flatten]] void multiply(const Product& p,
                                                                                               const SignBlock* blocks,
                                                                                               float magnitude) {
    for (std::int64_t k = 0; k < p.a.columns; k += SignBlock::rows, ++blocks) {
      for (std::int64_t top = 0; top < p.a.rows; top += strip_rows) {
        const Matrix a = p.a.block(top, k, strip_rows, SignBlock::rows);
        if (!tabulate(a)) return p.run_on_this_thread();
        const bool wraps = top + strip_rows >= p.a.rows;
        const bool is_last = k + a.columns == p.a.columns;
        Fetcher next(p.a.block(wraps ? 0 : top + strip_rows, wraps ? k + a.columns : k, strip_rows, SignBlock::rows));
        Fetcher result = is_last ? Fetcher(p.out.block(top, 0, strip_rows, p.out.columns)) : Fetcher();
        for (std::int64_t left = 0; left < p.out.columns; left += panel_columns) {
          next.fetch(strip_rows / 2);
          result.fetch(strip_rows);
          add_choices(sums_[top] + left, blocks->panels[left / panel_columns], k > 0);
        }
      }
    }
    store_sums<Isa::avx512>({p.out, p.a, p.b, p.accumulate, p.factor * magnitude},
                            {sums_, float32, p.out.rows, p.out.columns, sums_stride});
  }

 private:
  /// Rows a power of two apart would fight over the same places in the cache.
  static constexpr std::int64_t sums_stride = SignBlock::columns + lanes;

  [[gnu::target("avx512f,avx512bw")]] bool tabulate(const Matrix& a) {
    for (std::int64_t r = 0; r < strip_rows; ++r) {
      Stretch stretch;
      if (!stretch.read(a.row(std::min(r, a.rows - 1)), a.columns)) return false;
      units_[r] = stretch.unit;
      for (std::int64_t pair = 0; pair < pairs; ++pair) tables_[pair][r] = stretch.table(pair);
    }
    return true;
  }

  [[gnu::target("avx512f,avx512bw,avx512vnni")]] void add_choices(float* sums, const SignBlock::Pair* panel,
                                                                  bool add) const {
    using Sums [[gnu::vector_size(64)]] = std::int32_t;  // With __m512i, GCC would copy each one at every step.
    Sums held[strip_rows][vectors] = {};
#pragma GCC unroll 1
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
#pragma GCC unroll 24
      for (std::int64_t i = 0; i < strip_rows * vectors; ++i) {
        const __m512i choices = _mm512_load_si512(panel[pair].choices + i % vectors * lanes);
        const __m512i factors = _mm512_load_si512(panel[pair].factors + i % vectors * lanes);
        const __m512i chosen = _mm512_permutexvar_epi16(choices, tables_[pair][i / vectors]);
        Sums& sum = held[i / vectors][i % vectors];
        sum = reinterpret_cast<Sums>(_mm512_dpwssd_epi32(reinterpret_cast<__m512i>(sum), chosen, factors));
      }
    }
#pragma GCC unroll 24
    for (std::int64_t i = 0; i < strip_rows * vectors; ++i) {
      float* place = sums + i / vectors * sums_stride + i % vectors * lanes;
      const __m512 term = __builtin_convertvector(held[i / vectors][i % vectors], __m512) * units_[i / vectors];
      _mm512_store_ps(place, add ? _mm512_load_ps(place) + term : term);
    }
  }

  __m512i tables_[pairs][strip_rows];
  float units_[strip_rows];
  alignas(64) float sums_[rows][sums_stride];
};

}  // namespace halfstep::kernels::cpu::sign_words
