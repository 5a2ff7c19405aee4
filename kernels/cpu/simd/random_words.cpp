// A compiler that vectorises Philox spends most of its instructions on moving words between 32-bit and 64-bit lanes.
// Here each word stays in the low half of a 64-bit lane, which is where the processor's multiplication reads it.
#include "halfstep/kernels/cpu/simd/random_words.h"

#include "halfstep/kernels/cpu/parallel.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace halfstep::kernels::cpu {
namespace {

using detail::Philox;

#ifdef __x86_64__
/// Draws four blocks at a time, and returns how many that made.
[[gnu::target("avx2")]] std::int64_t draw_fours(std::uint32_t* words, const Philox philox, std::int64_t first,
                                                std::int64_t count) {
  using Lanes [[gnu::vector_size(32)]] = std::uint64_t;
  for (std::int64_t i = 0; i + 4 <= count; i += 4, words += 16) {
    // Interleaving the lanes at the end puts these in order.
    const Lanes offset = Lanes{0, 2, 1, 3} + philox.offset + static_cast<std::uint64_t>(first + i);
    Lanes x[4] = {offset, offset >> 32, Lanes{} + philox.stream, Lanes{} + (philox.stream >> 32)};
    Lanes keys[2] = {Lanes{} + philox.seed, Lanes{} + (philox.seed >> 32)};
    for (int round = 0; round < Philox::rounds; ++round) {
      const auto a = Lanes(_mm256_mul_epu32(__m256i(x[0]), _mm256_set1_epi64x(Philox::multiplier0)));
      const auto b = Lanes(_mm256_mul_epu32(__m256i(x[2]), _mm256_set1_epi64x(Philox::multiplier1)));
      x[0] = b >> 32 ^ x[1] ^ keys[0];
      x[1] = b;
      x[2] = a >> 32 ^ x[3] ^ keys[1];
      x[3] = a;
      keys[0] += Philox::key_step0;
      keys[1] += Philox::key_step1;
    }
    const auto front = __m256i((x[0] & UINT32_MAX) | x[1] << 32);
    const auto back = __m256i((x[2] & UINT32_MAX) | x[3] << 32);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(words), _mm256_unpacklo_epi64(front, back));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(words + 8), _mm256_unpackhi_epi64(front, back));
  }
  return count / 4 * 4;
}
#endif

}  // namespace

void draw_words(std::uint32_t* words, const Philox& philox, std::int64_t first, std::int64_t count) {
  std::int64_t done = 0;
#ifdef __x86_64__
  if (isa() != Isa::portable) done = draw_fours(words, philox, first, count);
#endif
  for (; done < count; ++done) std::ranges::copy(philox(first + done).words, words + 4 * done);
}

}  // namespace halfstep::kernels::cpu
