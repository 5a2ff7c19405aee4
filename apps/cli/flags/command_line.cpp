#include "halfstep/apps/cli/flags/command_line.h"

#include "halfstep/apps/cli/flags/config_file.h"
#include "halfstep/apps/cli/flags/options.h"
#include "halfstep/apps/cli/flags/run_flags.h"
#include "halfstep/apps/cli/flags/words.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/glob.h"

namespace halfstep::app {
namespace {

/// For the first word that the innermost command did not know, if any.
void refuse_unknown(const CLI::App& app) {
  const CLI::App* command = &app;
  while (!command->get_subcommands().empty()) command = command->get_subcommands()[0];
  std::vector<std::string> unknown = app.remaining(true);
  std::erase(unknown, "--");
  if (unknown.empty()) return;
  const std::string word = unshielded(unknown[0].substr(0, unknown[0].find('=')));
  std::vector<std::string> names;
  for (const CLI::App* inner : command->get_subcommands({})) names.push_back(inner->get_name());
  const char* kind = names.empty() ? "flag" : "command";
  refuse_if(names.empty() && !word.starts_with('-'),
            fmt::format("'{}' follows no flag. A value with spaces needs quotes.", word));
  if (names.empty()) {
    for (const std::string& name : flag_names(*command)) names.push_back("--" + name);
  }
  throw UsageError(fmt::format("'{}' is no {} of {}. Did you mean '{}'? --help lists them all.", word, kind,
                               command->get_name(), detail::by_likeness(word, names)[0]));
}

}  // namespace

Invocation parse_command_line(const std::vector<std::string>& words) {
  Invocation result;
  Flags& flags = result.flags;
  CLI::App app("Mixed-precision training. Start with: halfstep resnet18 train", "halfstep");
  app.set_version_flag("--version", HALFSTEP_VERSION);
  app.require_subcommand(1);
  add_commands(app, result);
  read_words_plainly(app);
  try {
    std::vector<std::string> reversed;
    std::transform(words.rbegin(), words.rend(), std::back_inserter(reversed), shielded);
    app.parse(reversed);
    CLI::App* command = &app;
    while (!command->get_subcommands().empty()) {
      command = command->get_subcommands()[0];
      result.name += (result.name.empty() ? "" : " ") + command->get_name();
    }
    if (flags.resume && !flags.out.empty()) inherit_flags(*command, result.name, flags);
    flags.record = record_flags(*command, result.name);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) refuse_unknown(app);
    return {.status = app.exit(error) == 0 ? 0 : 2};
  }
  flags.command = command_that_repeats(app);
  flags.table.keep_rows = !flags.output.empty();
  flags.images.table = {flags.table.encoding, flags.table.delimiter, flags.table.quoted, flags.table.keep_rows};
  return result;
}

std::optional<Flags> flags_of_run(const std::string& model, const std::string& weights) {
  namespace fs = std::filesystem;
  if (!fs::exists(weights)) return std::nullopt;
  fs::path folder = fs::is_directory(weights) ? fs::canonical(weights) : fs::absolute(weights).parent_path();
  if (!fs::exists(folder / train::RunFolder::config_name) || !config_in(folder).contains("halfstep_format")) {
    return std::nullopt;
  }
  if (folder.filename() == "best") folder = folder.parent_path();
  Flags flags = parse_command_line({model, "train", "--resume", "--out", folder.string()}).flags;
  refuse_if(flags.saved.empty(),
            weights + ": the run's state is not there to say which data it was validated on. Give --data.");
  return flags;
}

}  // namespace halfstep::app
