#include "halfstep/apps/interrupt.h"

#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>

#include "halfstep/apps/ranks.h"

namespace halfstep::app {
namespace {

/// In milliseconds, or 0.
std::atomic<std::int64_t> interrupted_at = 0;

// Launchers such as `timeout` send each signal twice, to the process and to its group.
void on_interrupt(int number) {
  timespec clock{};
  clock_gettime(CLOCK_MONOTONIC, &clock);
  const std::int64_t now = clock.tv_sec * 1000 + clock.tv_nsec / 1'000'000;
  std::int64_t first = 0;
  if (interrupted_at.compare_exchange_strong(first, now) || now - first < 1000) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

void catch_interrupts() {
  std::signal(SIGINT, on_interrupt);
  std::signal(SIGTERM, on_interrupt);
  std::signal(SIGXFSZ, SIG_IGN);  // A file past the user's size limit then fails as it would on a full disk.
}

void check_interrupt_together() {
  if (world().sum(interrupted_at != 0 ? 1 : 0) > 0) throw Interrupted("interrupted");
}

void check_interrupt() {
  if (world().size() == 1) check_interrupt_together();
}

}  // namespace halfstep::app
