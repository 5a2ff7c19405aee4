#include "halfstep/apps/cli/shell.h"

#include <fmt/format.h>

#include <algorithm>

#include "halfstep/apps/cli/commands.h"

namespace halfstep::app {

std::string shell_word(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("-_./:=+,").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  const bool has_controls = printable(word) != word;
  std::string quoted = has_controls ? "$'" : "'";
  for (const char c : word) {
    if (has_controls && c != ' ' && !is_plain(c)) {
      quoted += fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
    } else {
      quoted += c == '\'' ? "'\\''" : std::string{c};
    }
  }
  return quoted + "'";
}

}  // namespace halfstep::app
