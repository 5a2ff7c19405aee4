// Flags' values as the user typed them, and back as a line for a shell.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace halfstep::app {

/// CLI11 takes "[a, b]" for a list, and "{}", "%%" and "++" for marks of its own. This hides a word's start from it.
std::string shielded(const std::string& word);
std::string unshielded(const std::string& word);

/// Makes every option of every command take the shield off, and read 010 as ten.
void read_words_plainly(CLI::App& app);

/// The command that was parsed, with --config spelled out, and without --out and --resume.
std::string command_that_repeats(const CLI::App& app);

}  // namespace halfstep::app
