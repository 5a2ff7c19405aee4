// Messages and progress, which all go to standard error.
#pragma once

#include <string>

namespace halfstep::app {

/// With control characters spelled out, so that a file's or a class's name cannot drive the terminal.
std::string printable(const std::string& text);

/// While it is on, the next two print nothing.
void set_quiet(bool on);

/// Prints a message that stays. It may have several lines.
void say(const std::string& message);

/// On a terminal it rewrites one line in place. In a log it prints a line every ten seconds.
void show_progress(const std::string& line);

/// As 4:07 or 1:04:07.
std::string clock_time(double seconds);

}  // namespace halfstep::app
