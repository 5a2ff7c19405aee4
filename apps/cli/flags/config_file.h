#pragma once

#include <CLI/CLI.hpp>

#include "halfstep/apps/cli/flags/flags.h"

namespace halfstep::app {

/// Adds --config, for flags in a TOML file. It must be a command's first option, since it fills in those that follow.
void add_config_option(CLI::App& command, Flags& flags);

/// The long flags of a command, without their dashes.
std::vector<std::string> flag_names(const CLI::App& command);

}  // namespace halfstep::app
