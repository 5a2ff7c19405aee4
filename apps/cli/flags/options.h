// Every command and flag, with its help.
#pragma once

#include <CLI/CLI.hpp>

#include "halfstep/apps/cli/flags/command_line.h"

namespace halfstep::app {

/// Parsing will fill in `chosen`.
void add_commands(CLI::App& app, Invocation& chosen);

}  // namespace halfstep::app
