#include "halfstep/apps/train/interrupt.h"

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>

#include "halfstep/optim/distributed/world.h"

namespace halfstep {
namespace {

// A file past the user's size limit fails as it would on a full disk, once SIGXFSZ is ignored.
constexpr std::array signal_numbers = {SIGINT, SIGTERM, SIGXFSZ};
std::array<struct sigaction, signal_numbers.size()> earlier_actions;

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

detail::SignalGuard::SignalGuard() {
  for (std::size_t i = 0; i < signal_numbers.size(); ++i) {
    sigaction(signal_numbers[i], nullptr, &earlier_actions[i]);
    std::signal(signal_numbers[i], signal_numbers[i] == SIGXFSZ ? SIG_IGN : on_interrupt);
  }
}

detail::SignalGuard::~SignalGuard() {
  for (std::size_t i = 0; i < signal_numbers.size(); ++i) sigaction(signal_numbers[i], &earlier_actions[i], nullptr);
  interrupted_at = 0;
}

void detail::SignalGuard::check_together() {
  if (optim::World::join().sum(interrupted_at != 0 ? 1 : 0) > 0) throw train::Interrupted("interrupted");
}

void train::check_interrupt() {
  if (optim::World::join().size() == 1) detail::SignalGuard::check_together();
}

}  // namespace halfstep
