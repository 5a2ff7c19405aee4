// What a verbose `fit` prints with. It all goes to standard error, and only from rank 0.
#pragma once

#include <string>
#include <vector>

namespace halfstep::train {

/// With control characters spelled out, so that a file's or a class's name cannot drive the terminal.
std::string printable(const std::string& text);

/// Prints a message that stays, in place of the progress line. It may have several lines.
void say(const std::string& message, bool on_any_rank = false);

/// On a terminal it rewrites one line in place. In a log it prints a line every ten seconds.
void show_progress(const std::string& line);

/// Rows of cells in columns, of which the first is to the left and the others to the right.
std::string aligned(const std::vector<std::vector<std::string>>& rows, std::size_t widest = 40);

/// As 4:07 or 1:04:07.
std::string clock_time(double seconds);

}  // namespace halfstep::train
