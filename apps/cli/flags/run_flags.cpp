#include "halfstep/apps/cli/flags/run_flags.h"

#include <map>
#include <set>

#include "halfstep/apps/cli/commands.h"
#include "halfstep/apps/cli/flags/config_file.h"
#include "halfstep/apps/cli/flags/words.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/json.h"

namespace halfstep::app {
namespace {

namespace fs = std::filesystem;
using Values = std::map<std::string, std::vector<std::string>>;

Values read_given(const fs::path& file, const std::string& name) {
  if (!fs::exists(file)) return {};
  const Json record = detail::read_json(file);
  try {
    const std::string command = record.at("command");
    require(command == "halfstep " + name, "{}: it is a run of `{}`, and is left as it is", file.parent_path().string(),
            command);
    Values values = record.at("flags");
    for (const char* flag : {"data", "valid", "images", "weights"}) {
      for (std::string& path : values[flag]) {
        const fs::path there = record.at("started_in").get<std::string>() / fs::path(path);
        std::error_code error;
        if (fs::exists(there, error) && !fs::equivalent(there, path, error)) path = there.lexically_normal().string();
      }
    }
    return values;
  } catch (const Json::exception& error) {
    fail("{}: the folder is not a run, or this file is damaged: {}", file.string(), error.what());
  }
}

/// The reverse of `setting`.
std::vector<std::string> values_of(const std::string& stored) {
  if (stored.empty() || stored == "false") return {};
  if (stored.starts_with('\'')) return {stored.substr(1, stored.size() - 2)};
  return stored.starts_with('[') ? Json::parse(stored).get<std::vector<std::string>>() : std::vector{stored};
}

}  // namespace

std::string record_flags(const CLI::App& command, const std::string& name) {
  const std::set<std::string> of_one_call = {"out", "resume", "json", "trace-precision"};
  Json flags = Json::object();
  for (const std::string& flag : flag_names(command)) {
    const CLI::Option* option = command.get_option("--" + flag);
    if (!option->empty() && !of_one_call.contains(flag)) flags[flag] = option->results();
  }
  return dump({{"command", "halfstep " + name}, {"started_in", fs::current_path().string()}, {"flags", flags}}, 2) +
         '\n';
}

void inherit_flags(CLI::App& command, const std::string& name, Flags& flags) {
  flags.saved = train::read_settings(flags.out);
  Values values = read_given(fs::path(flags.out) / train::RunFolder::flags_name, name);
  for (const auto& [key, stored] : flags.saved) {
    std::string flag = key;
    std::ranges::replace(flag, '_', '-');
    const bool is_checksum = key == "data" || key == "valid";
    if (!is_checksum && command.get_option_no_throw("--" + flag) != nullptr && !stored.empty()) {
      values[flag] = values_of(stored);
    }
  }
  // Each of a pair says what the other does.
  for (const auto& [one, other] :
       {std::pair("epochs", "steps"), {"steps", "epochs"}, {"source", "source-column"}, {"source-column", "source"}}) {
    const CLI::Option* option = command.get_option_no_throw(std::string("--") + one);
    if (option != nullptr && !option->empty()) values.erase(other);
  }
  for (const auto& [flag, words] : values) {
    CLI::Option* option = command.get_option_no_throw("--" + flag);
    if (option == nullptr || !option->empty() || words.empty()) continue;
    for (const std::string& word : words) option->add_result(shielded(word));
    option->run_callback();
  }
  flags.optimizer.is_no_decay_shared = flags.optimizer.is_no_decay_shared || !values["no-decay"].empty();
}

}  // namespace halfstep::app
