// Conversions that are inlined into vector code. A `StridedRun` costs a call for each run, which is too much for
// kernels that hop from pixel to pixel and take only a few channels of each, or from one short row of a matrix to the
// next.
#pragma once

#include <algorithm>

#include "halfstep/core/element.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace halfstep::kernels::cpu {

/// Channels of a pixel that are worked on together.
inline constexpr std::int64_t pixel_lanes = 64;

/// Converts what it can with special instructions, and returns how many elements that was.
template <class To, class From>
std::int64_t convert_natively(To* /*out*/, const From* /*in*/, std::int64_t /*count*/) {
  return 0;
}

#ifdef __x86_64__
[[gnu::target("avx2,f16c")]] inline std::int64_t convert_natively(float* out, const detail::Half* in,
                                                                  std::int64_t count) {
  for (std::int64_t i = 0; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i))));
  }
  return count / 8 * 8;
}

[[gnu::target("avx2,f16c")]] inline std::int64_t convert_natively(detail::Half* out, const float* in,
                                                                  std::int64_t count) {
  for (std::int64_t i = 0; i + 8 <= count; i += 8) {
    const __m128i rounded = _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), rounded);
  }
  return count / 8 * 8;
}
#endif

template <Isa Set, std::int64_t Count = pixel_lanes, class To, class From>
void convert_lanes(To* out, const From* in) {
  if (Set != Isa::portable && convert_natively(out, in, Count) > 0) return;
  HALFSTEP_INDEPENDENT
  for (std::int64_t i = 0; i < Count; ++i) out[i] = detail::convert<To>(in[i]);
}

template <class T>
[[gnu::noinline]] void read_some_lanes(T* out, const StridedRun& line, std::int64_t count) {
  StridedRun(out, detail::dtype_of<T>()).write(count, line.read(count, out));
  std::fill(out + count, out + pixel_lanes, T(0));
}

template <class T>
[[gnu::noinline]] void write_some_lanes(const StridedRun& line, const T* values, std::int64_t count) {
  line.write(count, values);
}

/// Fills `pixel_lanes` values with the first `count` of a dense line of floating type, and zeros.
template <Isa Set, class T>
void read_lanes(T* out, const StridedRun& line, std::int64_t count) {
  if (count < pixel_lanes || !std::is_same_v<T, float>) return read_some_lanes(out, line, count);
  detail::visit_floating(line.dtype(),
                         [&](auto stored) { convert_lanes<Set>(out, static_cast<decltype(stored)*>(line.data())); });
}

template <Isa Set, class T>
void write_lanes(const StridedRun& line, const T* values, std::int64_t count) {
  if (count < pixel_lanes || !std::is_same_v<T, float>) return write_some_lanes(line, values, count);
  detail::visit_floating(line.dtype(),
                         [&](auto stored) { convert_lanes<Set>(static_cast<decltype(stored)*>(line.data()), values); });
}

/// Copies `count` values of any line of floating type.
template <Isa Set, class T>
void read_row(T* out, const StridedRun& line, std::int64_t count) {
  constexpr std::int64_t piece = 32;
  std::int64_t at = 0;
  if (line.is_dense() && std::is_same_v<T, float>) {
    detail::visit_floating(line.dtype(), [&](auto stored) {
      const auto* in = static_cast<decltype(stored)*>(line.data());
      for (; at + piece <= count; at += piece) convert_lanes<Set, piece>(out + at, in + at);
    });
  }
  if (at == count) return;
  const T* rest = line.from(at).read(count - at, out + at);
  if (rest != out + at) std::copy_n(rest, count - at, out + at);
}

template <Isa Set, class T>
void write_row(const StridedRun& line, const T* values, std::int64_t count) {
  std::int64_t at = 0;
  for (; line.is_dense() && at + pixel_lanes <= count; at += pixel_lanes) {
    write_lanes<Set>(line.from(at), values + at, pixel_lanes);
  }
  if (at < count) line.from(at).write(count - at, values + at);
}

}  // namespace halfstep::kernels::cpu
