// Flags from a TOML file, and back as a line for a shell.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace halfstep::app {

/// Adds --config. It must be a command's first option, since it fills in those that follow.
void add_config_option(CLI::App& command);

/// The command that was parsed, with --config spelled out, and without --out and --resume.
std::string command_that_repeats(const CLI::App& app);

}  // namespace halfstep::app
