#include "halfstep/apps/cli/flags_as_text.h"

#include <algorithm>
#include <sstream>

#include "halfstep/apps/cli/commands.h"
#include "halfstep/apps/cli/flags.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/glob.h"

namespace halfstep::app {
namespace {

/// Such as [t5], [t5.train] or [train], for `t5 train`.
bool is_own_section(const std::vector<std::string>& section, const CLI::App& command) {
  return std::ranges::all_of(section, [&](const std::string& name) {
    return name == command.get_name() || name == command.get_parent()->get_name();
  });
}

void apply_config(CLI::App& command, const std::string& file) {
  std::istringstream text(data::read_text(file));
  for (CLI::ConfigItem& item : CLI::ConfigTOML().from_config(text)) {
    if (item.name == "++" || item.name == "--") continue;  // CLI11's marks for the two ends of a section.
    for (const std::string& name : item.parents) {
      constexpr std::array commands = {"resnet18", "t5", "bench", "info", "train", "eval", "predict", "generate"};
      refuse_if(std::ranges::count(commands, name) == 0,
                fmt::format("{}: [{}] is no command. Put the keys under a section such as [t5.train], or under none.",
                            file, name));
    }
    if (!is_own_section(item.parents, command)) continue;
    std::ranges::replace(item.name, '_', '-');
    CLI::Option* option = command.get_option_no_throw("--" + item.name);
    if (option == nullptr || item.name == "config") {
      std::vector<std::string> names;
      for (const CLI::Option* known : command.get_options()) names.push_back(known->get_single_name());
      throw UsageError(fmt::format("{}: '{}' is no flag of this command. {}", file, item.name,
                                   detail::nearest_names(item.name, names)));
    }
    if (option->empty()) option->add_result(item.inputs);  // The command line outranks the file.
  }
}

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

}  // namespace

void add_config_option(CLI::App& command) {
  command.add_option_function<std::string>(
      "--config", [&command](const std::string& file) { apply_config(command, file); },
      "A TOML file of flags, such as lr = 0.01; the command line outranks it");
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
