#include "halfstep/apps/cli/flags/config_file.h"

#include <toml++/toml.h>

#include <algorithm>
#include <map>

#include "halfstep/apps/cli/flags/words.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/glob.h"

namespace halfstep::app {
namespace {

using Commands = std::vector<const CLI::App*>;

struct Setting {
  /// How narrow its section is: 0 at the top, 1 for [train], 2 for [t5] and 3 for [t5.train].
  int rank = -1;
  std::vector<std::string> values;
};

class ConfigReader {
 public:
  ConfigReader(std::string file, const CLI::App& command) : file_(std::move(file)), command_(command) {}

  /// `scope` has the commands that the table's keys are for.
  void read(const toml::table& table, const Commands& scope, int rank) {
    for (const auto& [key, node] : table) {
      std::string name(key.str());
      if (node.is_table()) {
        const Commands narrower = those_called(name, scope);
        refuse_if(narrower.empty(), fmt::format("{}: [{}] is no command. Put the keys under a section such as "
                                                "[t5.train], or under none.",
                                                place_of(node), name));
        read(*node.as_table(), narrower, rank + (narrower[0]->get_name() == name ? 1 : 2));
        continue;
      }
      std::ranges::replace(name, '_', '-');
      std::vector<std::string> known;
      for (const CLI::App* command : scope) std::ranges::copy(flag_names(*command), std::back_inserter(known));
      if (std::ranges::count(known, name) == 0) {
        std::ranges::sort(known);
        known.erase(std::ranges::unique(known).begin(), known.end());
        throw UsageError(fmt::format("{}: '{}' is no flag{}. {}", place_of(node), name,
                                     rank > 0 ? " of this command" : "", detail::nearest_names(name, known)));
      }
      Setting& setting = settings[name];
      if (std::ranges::count(scope, &command_) == 0) continue;
      refuse_if(rank == setting.rank, fmt::format("{}: '{}' is given twice", place_of(node), name));
      if (rank > setting.rank) setting = {rank, values_of(node)};
    }
  }

  std::map<std::string, Setting> settings;

 private:
  static Commands those_called(const std::string& name, Commands scope) {
    std::erase_if(scope, [&](const CLI::App* command) {
      return command->get_name() != name && command->get_parent()->get_name() != name;
    });
    return scope;
  }

  std::string place_of(const toml::node& node) const { return fmt::format("{}:{}", file_, node.source().begin.line); }

  std::vector<std::string> values_of(const toml::node& node) const {
    if (node.is_string()) return {node.as_string()->get()};
    if (node.is_boolean()) return {fmt::format("{}", node.as_boolean()->get())};
    if (node.is_integer()) return {fmt::format("{}", node.as_integer()->get())};
    if (node.is_floating_point()) return {fmt::format("{}", node.as_floating_point()->get())};
    refuse_if(!node.is_array(),
              place_of(node) + ": a flag takes a text, a number, true, false or a list. Put this value in quotes.");
    std::vector<std::string> values;
    for (const toml::node& element : *node.as_array()) {
      std::ranges::copy(values_of(element), std::back_inserter(values));
    }
    return values;
  }

  std::string file_;
  const CLI::App& command_;
};

toml::table read_toml(const std::string& file) {
  try {
    return toml::parse(data::read_text(file));
  } catch (const toml::parse_error& error) {
    throw UsageError(fmt::format("{}:{}: it is not valid TOML: {}. A text needs quotes, as in optimizer = 'adamw'.",
                                 file, error.source().begin.line, error.description()));
  } catch (const Error& error) {
    const std::string message = error.what();
    const std::size_t advice = message.find("Name the file's encoding");
    fail("{}{}", message.substr(0, advice),
         advice == std::string::npos ? "" : "Save it as UTF-8, which TOML requires.");
  }
}

void apply_config(CLI::App& command, const std::string& file, Flags& flags) {
  const CLI::App* program = &command;
  while (program->get_parent() != nullptr) program = program->get_parent();
  Commands all;
  for (const CLI::App* outer : program->get_subcommands({})) {
    const Commands inner = outer->get_subcommands({});
    all.insert(all.end(), inner.begin(), inner.end());
    if (inner.empty()) all.push_back(outer);
  }
  ConfigReader reader(file, command);
  reader.read(read_toml(file), all, 0);
  const bool has_length = command.get_option_no_throw("--epochs") != nullptr && command.count("--epochs") > 0;
  for (const auto& [name, setting] : reader.settings) {
    CLI::Option* option = command.get_option_no_throw("--" + name);
    // The command line outranks the file, and so does its --epochs the file's steps.
    if (option == nullptr || !option->empty() || (name == "steps" && has_length)) continue;
    for (const std::string& value : setting.values) option->add_result(shielded(value));
    if (name == "no-decay") flags.optimizer.is_no_decay_shared = setting.rank < 2;
  }
}

}  // namespace

void add_config_option(CLI::App& command, Flags& flags) {
  command.add_option_function<std::string>(
      "--config", [&](const std::string& file) { apply_config(command, file, flags); },
      "A TOML file of flags, such as lr = 0.01; the command line outranks it");
}

std::vector<std::string> flag_names(const CLI::App& command) {
  std::vector<std::string> names;
  for (const CLI::Option* option : command.get_options()) {
    const std::string name = option->get_single_name();
    if (!option->get_positional() && name != "config" && name != "help") names.push_back(name);
  }
  return names;
}

}  // namespace halfstep::app
