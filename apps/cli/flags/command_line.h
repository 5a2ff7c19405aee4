#pragma once

#include "halfstep/apps/cli/commands.h"

namespace halfstep::app {

using Command = Output (*)(const Flags&);

struct Invocation {
  /// Null if help or an error was printed instead, and the program should exit with `status`.
  Command command = nullptr;
  /// Such as "t5 train".
  std::string name = {};
  Flags flags = {};
  int status = 0;
};

/// `words` follow the program's name.
Invocation parse_command_line(const std::vector<std::string>& words);

/// The flags with which a run of `model` would be resumed, from its folder or its weights. It gives nothing for weights
/// that no run wrote, and throws if the run is no longer with them.
std::optional<Flags> flags_of_run(const std::string& model, const std::string& weights);

}  // namespace halfstep::app
