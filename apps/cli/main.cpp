// Exit status: 0, 1 for a failed run or bad data, 2 for bad usage.
#include <csignal>
#include <iostream>
#include <regex>
#include <thread>

#include "halfstep/apps/cli/flags/command_line.h"
#include "halfstep/apps/cli/precision.h"
#include "halfstep/apps/cli/ranks.h"

namespace halfstep::app {
namespace {

int run_command(int argc, char** argv) {
  const auto [command, name, flags, status] = parse_command_line({argv + 1, argv + argc});
  if (command == nullptr) return status;
  world().require_alike({{"the command", "'" + name + "'"}});
  check_precision_flags(flags.precision);
  if (flags.threads) set_num_threads(*flags.threads);
  set_deterministic(flags.deterministic);
  const Output output = command(flags);
  if (world().rank() == 0) std::cout << (flags.json ? dump(output.json) : output.text) << '\n' << std::flush;
  return std::cout ? 0 : 1;
}

/// The library's advice is for programs. This gives it as flags.
std::string in_flags(std::string message) {
  if (message.starts_with("out of memory on")) {
    for (const auto& [cure, flag] : {std::pair("a smaller batch", "--batch"),
                                     {"16 bits", "--precision"},
                                     {"recomputation", "--recompute"},
                                     {"a lean optimizer", "--lean"},
                                     {"LoRA", "t5's --lora"},
                                     {"more memory", "--memory-limit"}}) {
      message = std::regex_replace(message, std::regex(cure), std::string("$& (") + flag + ")");
    }
    return message;
  }
  const std::size_t cure = message.find(" policy.keep_fp32(");
  if (cure == std::string::npos) return message;
  return message.substr(0, cure) +
         std::regex_replace(message.substr(cure + 7), std::regex(R"re(\.keep_fp32\("(.*?)"\))re"), " --keep-fp32 '$1'");
}

// Most errors strike every rank. The others give rank 0 time to say so and to end the job, so that it is said once.
void say_error(int rank, const std::string& message) {
  if (rank > 0) std::this_thread::sleep_for(std::chrono::seconds(5));
  say((rank > 0 ? "halfstep, rank " + std::to_string(rank) + ": " : "halfstep: ") + in_flags(message),
      /*on_any_rank=*/true);
}

}  // namespace
}  // namespace halfstep::app

int main(int argc, char** argv) {
  using namespace halfstep::app;
  std::signal(SIGPIPE, SIG_IGN);  // A run that finds its pipe closed saves, and then stops.
  int rank = 0;
  try {
    rank = world().rank();
    return run_command(argc, argv);
  } catch (const std::bad_alloc&) {
    say_error(rank, "out of memory. Use a smaller --batch or --image-size, or less data.");
    return 1;
  } catch (const std::exception& error) {
    say_error(rank, error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}
