#include "halfstep/apps/train/interrupt.h"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>

#include "halfstep/optim/distributed/world.h"

namespace halfstep {
namespace {

// The last two are ignored, so a write to a closed pipe or past the user's size limit just fails.
constexpr std::array signal_numbers = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGXFSZ};
std::array<struct sigaction, signal_numbers.size()> earlier_actions;

/// In milliseconds, or 0.
std::atomic<std::int64_t> interrupted_at = 0;

// Launchers such as `timeout` send each signal twice, to the process and to its group.
void on_interrupt(int number) {
  timespec clock{};
  clock_gettime(CLOCK_MONOTONIC, &clock);
  const std::int64_t now = clock.tv_sec * 1000 + clock.tv_nsec / 1'000'000;
  std::int64_t first = 0;
  if (interrupted_at.compare_exchange_strong(first, now) || now - first < 1000 || number == SIGHUP) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

/// As when the messages go to `head`, or to a `tee` that Ctrl-C has ended.
bool has_pipe_closed() {
  struct stat status{};
  pollfd errors{STDERR_FILENO, 0, 0};
  return poll(&errors, 1, 0) == 1 && fstat(STDERR_FILENO, &status) == 0 && S_ISFIFO(status.st_mode);
}

std::atomic<bool> is_guarded = false;

}  // namespace

detail::SignalGuard::SignalGuard() {
  for (std::size_t i = 0; i < signal_numbers.size(); ++i) {
    const int number = signal_numbers[i];
    sigaction(number, nullptr, &earlier_actions[i]);
    const bool is_under_nohup = number == SIGHUP && earlier_actions[i].sa_handler == SIG_IGN;
    std::signal(number, number == SIGPIPE || number == SIGXFSZ || is_under_nohup ? SIG_IGN : on_interrupt);
  }
  is_guarded = true;
}

detail::SignalGuard::~SignalGuard() {
  for (std::size_t i = 0; i < signal_numbers.size(); ++i) sigaction(signal_numbers[i], &earlier_actions[i], nullptr);
  interrupted_at = 0;
  is_guarded = false;
}

void detail::SignalGuard::check_together() {
  const bool must_stop = interrupted_at != 0 || (is_guarded && has_pipe_closed());
  if (optim::World::join().sum(must_stop ? 1 : 0) > 0) throw train::Interrupted("interrupted");
}

void train::check_interrupt() {
  if (optim::World::join().size() == 1) detail::SignalGuard::check_together();
}

}  // namespace halfstep
