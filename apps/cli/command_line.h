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

Invocation parse_command_line(int argc, char** argv);

}  // namespace halfstep::app
