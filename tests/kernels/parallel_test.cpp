#include "halfstep/kernels/cpu/parallel.h"

#include <chrono>
#include <thread>

#include "halfstep/tests/support.h"

namespace test {

using hs::kernels::cpu::parallel_for;

TEST_CASE("a parallel loop visits each index once, in ranges that start at whole grains") {
  const int threads = hs::num_threads();
  hs::set_num_threads(GENERATE(1, 2, 3, 7));
  const std::int64_t count = GENERATE(1, 5, 33, 1009);
  const std::int64_t grain = GENERATE(1, 4, 50);
  std::vector<std::atomic<int>> visits(count);
  std::atomic<int> odd_ranges = 0;
  parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end) {
    if (begin % grain != 0 || begin >= end) ++odd_ranges;
    for (std::int64_t i = begin; i < end; ++i) ++visits.at(i);
  });
  hs::set_num_threads(threads);
  CHECK(std::ranges::all_of(visits, [](const std::atomic<int>& times) { return times == 1; }));
  CHECK(odd_ranges == 0);
}

TEST_CASE("a thread that is held up has the rest of its work done by another") {
  using Clock = std::chrono::steady_clock;
  constexpr std::int64_t count = 320;
  const int threads = hs::num_threads();
  hs::set_num_threads(2);
  const bool has_threads = hs::num_threads() == 2;
  std::atomic<std::int64_t> done = 0;
  std::int64_t done_meanwhile = 0;
  hs::kernels::cpu::run_on_team(2, 2, count, 1, [&](std::int64_t begin, std::int64_t end) {
    if (begin == 0) {
      const Clock::time_point deadline = Clock::now() + std::chrono::seconds(10);
      while (done < count - end && Clock::now() < deadline) std::this_thread::yield();
      done_meanwhile = done;
    }
    done += end - begin;
  });
  hs::set_num_threads(threads);
  if (!has_threads) SKIP("this build has no OpenMP");
  CHECK(done_meanwhile > count * 9 / 10);
}

}  // namespace test
