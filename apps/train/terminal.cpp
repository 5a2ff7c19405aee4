#include "halfstep/apps/train/terminal.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <sstream>

#include "halfstep/optim/distributed/world.h"

namespace halfstep::train {
namespace {

bool is_quiet() { return optim::World::join().rank() > 0; }

const char* clear_line() { return isatty(STDERR_FILENO) != 0 ? "\r\x1b[K" : ""; }

}  // namespace

std::string printable(const std::string& text) {
  std::string safe;
  for (std::size_t i = 0; i < text.size(); ++i) {
    // U+0080 to U+009F are controls too. In UTF-8 they are 0xC2 and then their own number.
    const bool is_c1 = text[i] == '\xc2' && i + 1 < text.size() && (text[i + 1] & 0xe0) == 0x80;
    const auto byte = static_cast<unsigned char>(text[is_c1 ? ++i : i]);
    safe += is_c1 || byte < 0x20 || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, text[i]);
  }
  return safe;
}

void say(const std::string& message, bool on_any_rank) {
  if (!on_any_rank && is_quiet()) return;
  std::istringstream lines(message);
  for (std::string line; std::getline(lines, line);) std::cerr << clear_line() + printable(line) + '\n';
}

void show_progress(const std::string& line) {
  using namespace std::chrono_literals;
  static std::chrono::steady_clock::time_point next;
  const auto now = std::chrono::steady_clock::now();
  if (is_quiet() || now < next) return;
  if (winsize size{}; ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0) {
    std::cerr << clear_line() + line.substr(0, size.ws_col > 0 ? size.ws_col - 1 : line.size());
    next = now + 100ms;
  } else {
    say(line);
    next = now + 10s;
  }
}

std::string aligned(const std::vector<std::vector<std::string>>& rows, std::size_t widest) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::clamp(printable(row[i]).size(), widths[i], widest);
  }
  std::string text;
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      text += i == 0 ? fmt::format("\n{:<{}}", printable(row[i]), widths[i])
                     : fmt::format("  {:>{}}", printable(row[i]), widths[i]);
    }
  }
  return text.erase(0, 1);
}

std::string clock_time(double seconds) {
  const auto whole = std::llround(seconds);
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace halfstep::train
