// Exit status: 0, 1 for a failed run or bad data, 2 for bad usage.
#include <iostream>

#include "halfstep/apps/command_line.h"
#include "halfstep/apps/precision.h"
#include "halfstep/apps/terminal.h"

int main(int argc, char** argv) {
  using namespace halfstep::app;
  try {
    const auto [command, flags, status] = parse_command_line(argc, argv);
    if (command == nullptr) return status;
    check_precision_flags(flags.precision);
    if (flags.threads) halfstep::set_num_threads(*flags.threads);
    halfstep::set_deterministic(flags.deterministic);
    const Output output = command(flags);
    std::cout << (flags.json ? dump(output.json) : output.text) << '\n' << std::flush;
    return std::cout ? 0 : 1;
  } catch (const std::bad_alloc&) {
    say("halfstep: out of memory. Use a smaller --batch or --image-size, or less data.");
    return 1;
  } catch (const std::exception& error) {
    say(std::string("halfstep: ") + error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}
