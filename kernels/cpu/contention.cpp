#include "halfstep/kernels/cpu/contention.h"

#ifdef _OPENMP
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace halfstep::kernels::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// The cores are shared if, over one window, some thread spent this much of the time waiting for one.
constexpr double contended_share = 0.25;
constexpr Clock::duration window = 40ms;
/// We then give way before we measure again, for twice as long each time. So a passing load costs little, and so does
/// measuring under a lasting one.
constexpr Clock::duration shortest_backoff = 80ms;
constexpr Clock::duration longest_backoff = 2560ms;

/// OpenMP counts them once, at the start.
const int cores_at_start = omp_get_num_procs();  // NOLINT(bugprone-throwing-static-initialization)

/// Seconds for which the calling thread was ready to run but had no core, since it last asked.
double run_queue_delay() {
  thread_local double before = 0;
  double ran = 0;
  double waited = before;
  std::ifstream("/proc/thread-self/schedstat") >> ran >> waited;
  return (waited - std::exchange(before, waited)) / 1e9;
}

/// Throws where OpenMP would end the process, as under `ulimit -u`.
void check_room_for_threads(int count) {
  std::mutex gate;
  std::vector<std::jthread> threads(count);
  const std::scoped_lock closed(gate);
  for (std::jthread& thread : threads) thread = std::jthread([&] { const std::scoped_lock passing(gate); });
}

/// OpenMP has no call for this, and reads OMP_WAIT_POLICY before any code of ours runs. But it stops spinning while it
/// has more threads than cores, idle ones included. So a thread starts a team of that size, and sleeps with it.
void stop_spinning_until(Clock::time_point end) try {
  check_room_for_threads(cores_at_start + 1);
  std::thread([end] {
#pragma omp parallel num_threads(cores_at_start + 1)
    if (omp_get_thread_num() == 0) std::this_thread::sleep_until(end);
  }).detach();
} catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): spinning is slower, but still right.
}

/// Watches one thread's team. Only a spinning team is measured, since one that sleeps also waits to be woken.
class Monitor {
 public:
  int threads_with_a_core(int threads) {
    if (Clock::now() >= next_look_) look(threads);
    return std::max(threads - cores_lost_, 1);
  }

 private:
  void look(int threads) {
    double longest = 0;
    double total = 0;
#pragma omp parallel num_threads(threads) reduction(max : longest) reduction(+ : total)
    longest = total = run_queue_delay();

    const Clock::time_point now = Clock::now();
    const double seconds = std::chrono::duration<double>(now - std::exchange(last_look_, now)).count();
    if (cores_lost_ > 0 || longest < contended_share * seconds) {
      if (cores_lost_ == 0) backoff_ = shortest_backoff;
      cores_lost_ = 0;
      next_look_ = now + window;
      return;
    }
    cores_lost_ = std::max(static_cast<int>(std::lround(total / seconds)), 1);
    next_look_ = now + backoff_;
    backoff_ = std::min(2 * backoff_, longest_backoff);
    stop_spinning_until(next_look_);
  }

  Clock::time_point last_look_;
  Clock::time_point next_look_;
  Clock::duration backoff_ = shortest_backoff;
  int cores_lost_ = 0;
};

}  // namespace

int threads_with_a_core(int threads) {
  thread_local Monitor monitor;
  return threads > 1 ? monitor.threads_with_a_core(threads) : 1;
}

}  // namespace halfstep::kernels::cpu

#else

int halfstep::kernels::cpu::threads_with_a_core(int /*threads*/) { return 1; }

#endif
