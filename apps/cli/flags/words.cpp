#include "halfstep/apps/cli/flags/words.h"

#include <algorithm>
#include <regex>

#include "halfstep/apps/cli/shell.h"

namespace halfstep::app {
namespace {

constexpr char shield = '\x1f';

}  // namespace

std::string shielded(const std::string& word) {
  if (const std::size_t at = word.find("=[");
      word.starts_with("--") && at != std::string::npos && at == word.find('=')) {
    return std::string(word).insert(at + 1, 1, shield);
  }
  const bool is_special =
      word.starts_with('[') || word.starts_with(shield) || word == "{}" || word == "%%" || word == "++";
  return is_special ? shield + word : word;
}

std::string unshielded(const std::string& word) { return word.substr(word.starts_with(shield) ? 1 : 0); }

void read_words_plainly(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option->get_positional() || option->get_items_expected_max() == 0) continue;
    const bool is_integer = option->get_type_name().starts_with("INT") || option->get_type_name().starts_with("UINT");
    option->transform([is_integer](const std::string& word) {
      static const std::regex leading_zeros("^\\s*\\+?0+(?=\\d)");
      return is_integer ? std::regex_replace(word, leading_zeros, "") : unshielded(word);
    });
  }
  for (CLI::App* command : app.get_subcommands({})) read_words_plainly(*command);
}

std::string command_that_repeats(const CLI::App& app) {
  std::string line = app.get_name();
  for (const CLI::Option* option : app.get_options()) {
    const std::string name = option->get_name();
    if (name == "--config" || name == "--out" || name == "--resume") continue;
    for (const std::string& value : option->results()) {
      if (option->get_items_expected_max() == 0) {
        line += ' ' + name + (value == "true" ? "" : '=' + shell_word(value));
      } else {
        line += ' ' + name + (value.starts_with('-') ? '=' : ' ') + shell_word(value);
      }
    }
  }
  for (const CLI::App* command : app.get_subcommands()) line += ' ' + command_that_repeats(*command);
  return line;
}

}  // namespace halfstep::app
