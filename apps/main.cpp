// Exit status: 0, 1 for a failed run or bad data, 2 for bad usage.
#include <iostream>
#include <thread>

#include "halfstep/apps/command_line.h"
#include "halfstep/apps/precision.h"
#include "halfstep/apps/ranks.h"
#include "halfstep/apps/terminal.h"

namespace halfstep::app {
namespace {

int run_command(int argc, char** argv) {
  const auto [command, name, flags, status] = parse_command_line(argc, argv);
  if (command == nullptr) return status;
  detail::require_alike(world(), {{"the command", name}});
  check_precision_flags(flags.precision);
  if (flags.threads) set_num_threads(*flags.threads);
  set_deterministic(flags.deterministic);
  const Output output = command(flags);
  if (is_first_rank()) std::cout << (flags.json ? dump(output.json) : output.text) << '\n' << std::flush;
  return std::cout ? 0 : 1;
}

// Most errors strike every rank. The others give rank 0 time to say so and to end the job, so that it is said once.
void say_error(int rank, const std::string& message) {
  if (rank > 0) std::this_thread::sleep_for(std::chrono::seconds(5));
  set_quiet(false);
  say((rank > 0 ? "halfstep, rank " + std::to_string(rank) + ": " : "halfstep: ") + message);
}

}  // namespace
}  // namespace halfstep::app

int main(int argc, char** argv) {
  using namespace halfstep::app;
  int rank = 0;
  try {
    rank = world().rank();
    set_quiet(rank > 0);
    return run_command(argc, argv);
  } catch (const std::bad_alloc&) {
    say_error(rank, "out of memory. Use a smaller --batch or --image-size, or less data.");
    return 1;
  } catch (const std::exception& error) {
    say_error(rank, error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}
