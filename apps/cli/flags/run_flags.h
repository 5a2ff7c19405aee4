// A run's flags, so that a resume needs none. Its state has those that decide the weights, with the defaults that they
// had then. Its flags.json has all that were given, with the data's path and the folder that the run was started in.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "halfstep/apps/cli/flags/flags.h"

namespace halfstep::app {

/// The text of flags.json, for a parsed `train` command whose full name is `name`.
std::string record_flags(const CLI::App& command, const std::string& name);

/// Gives each option that has no value the one of the run in `flags.out`.
void inherit_flags(CLI::App& command, const std::string& name, Flags& flags);

}  // namespace halfstep::app
