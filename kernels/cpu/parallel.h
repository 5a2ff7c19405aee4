// Threads and vector instructions.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <type_traits>

#include "halfstep/kernels/view.h"

// Promises that the next loop's iterations do not depend on each other, though its arrays may be one and the same.
#ifdef __clang__
#define HALFSTEP_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define HALFSTEP_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace halfstep::kernels::cpu {

/// Elements of cheap work below which another thread does not pay.
inline constexpr std::int64_t thread_grain = 16384;

/// Passes `num_threads()` on to OpenMP, which keeps a count for each calling thread. It returns the size that a team
/// will then really have, which is 1 inside another team. oneDNN hangs if it gets fewer threads than it planned for.
int apply_thread_count();

/// While one exists that is `on`, the calling thread's kernels use no other thread, and nor does oneDNN.
class OneThread {
 public:
  explicit OneThread(bool on);
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  ~OneThread();

 private:
  bool was_on_;
  [[maybe_unused]] int threads_;
};

using RangeBody = std::function<void(std::int64_t begin, std::int64_t end)>;
/// Cuts the range into a part for each of `threads`, of which only `running` take part.
void run_on_team(int threads, int running, std::int64_t count, std::int64_t grain, const RangeBody& body);
void run_on_threads(std::int64_t count, std::int64_t grain, const RangeBody& body);

/// Calls `body(begin, end)` on ranges that cover [0, count). They start at multiples of `grain`.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
  if (count > grain) return run_on_threads(count, grain, std::cref(body));
  if (count > 0) body(0, count);
}

/// A grain that gives each thread one range, for loops over columns, where narrow ranges would read memory in scraps.
std::int64_t widest_share(std::int64_t count, std::int64_t multiple);

/// Calls `body(item)` for each of `count` large items. Whichever thread is free takes the next.
template <class Body>
void share_out(std::int64_t count, const Body& body) {
  std::atomic<std::int64_t> next = 0;
  parallel_for(count, 1, [&](std::int64_t /*begin*/, std::int64_t /*end*/) {
    for (std::int64_t item = next++; item < count; item = next++) body(item);
  });
}

enum class Isa : std::uint8_t { portable, avx2, avx512 };

/// The widest that the processor has and HALFSTEP_MAX_ISA allows.
Isa find_isa();
inline Isa isa() {
  static const Isa found = find_isa();
  return found;
}
std::string to_string(Isa isa);

#ifdef __x86_64__
// The loop's captures are copied here, so that they can live in registers. An argument by value would be copied through
// memory, and wait there for all earlier stores. Haswell lacks prfchw, the prefetch for writing, and passes over it.
template <class Loop>
[[gnu::target("avx2,fma,f16c,prfchw"), gnu::flatten]] void with_avx2(const Loop& loop) {
  Loop{loop}(std::integral_constant<Isa, Isa::avx2>());
}

template <class Loop>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c,prfchw"), gnu::flatten]] void with_avx512(const Loop& loop) {
  Loop{loop}(std::integral_constant<Isa, Isa::avx512>());
}
#endif

/// Runs a loop in one instruction set, which the processor must have.
template <Isa Set, class Loop>
void compiled_for(const Loop& loop) {
#ifdef __x86_64__
  if constexpr (Set == Isa::avx512) with_avx512(loop);
  if constexpr (Set == Isa::avx2) with_avx2(loop);
#endif
  if constexpr (Set == Isa::portable) Loop{loop}(std::integral_constant<Isa, Set>());
}

/// Runs a plain loop in the processor's widest vectors. It is inlined into a function for each instruction set, where
/// the compiler vectorises it, and is told which as a constant. It should capture by value.
template <class Loop>
void with_isa(const Loop& loop) {
#ifdef __x86_64__
  if (isa() == Isa::avx512) return with_avx512(loop);
  if (isa() == Isa::avx2) return with_avx2(loop);
#endif
  Loop{loop}(std::integral_constant<Isa, Isa::portable>());
}

/// The same for a loop that need not know.
template <class Loop>
void vectorised(const Loop& loop) {
  with_isa([loop](auto /*set*/) { loop(); });
}

/// `vectorised` for the usual loop: `body(i)` for each i in [begin, end), none of which depends on another.
template <class Body>
void vector_for(std::int64_t begin, std::int64_t end, const Body& body) {
  vectorised([=] {
    HALFSTEP_INDEPENDENT
    for (std::int64_t i = begin; i < end; ++i) body(i);
  });
}

/// Folds `term(i)` over [0, count). Separate lanes let it use vectors while the order of operations stays fixed.
template <class T, class Combine, class Term>
T vector_fold(std::int64_t count, T identity, const Combine& combine, const Term& term) {
  T total = identity;
  vectorised([=, &total] {
    constexpr std::int64_t width = 32;
    T folded = identity;
    std::int64_t i = 0;
    if (count >= width) {
      T lanes[width];
      std::fill_n(lanes, width, identity);
      for (; i + width <= count; i += width) {
        for (std::int64_t lane = 0; lane < width; ++lane) lanes[lane] = combine(lanes[lane], term(i + lane));
      }
#pragma GCC unroll 5
      for (std::int64_t half = width / 2; half > 0; half /= 2) {
        for (std::int64_t lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + half]);
      }
      folded = lanes[0];
    }
    for (; i < count; ++i) folded = combine(folded, term(i));
    total = folded;
  });
  return total;
}

}  // namespace halfstep::kernels::cpu
