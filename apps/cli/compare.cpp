#include "halfstep/apps/cli/commands.h"
#include "halfstep/core/io/file.h"

namespace halfstep::app {

Output compare(const Flags& flags) {
  const train::Comparison comparison = train::compare_runs({flags.files.begin(), flags.files.end()});
  const std::string page = flags.output.empty() ? "compare.html" : flags.output;
  refuse_if(!page.ends_with(".html"), "--output must end in .html, got " + page);
  refuse_if(std::filesystem::exists(page) &&
                detail::read_file(page).find("<title>halfstep: Runs compared") == std::string::npos,
            page + " is there, and is no comparison of runs. Choose another with --output.");
  detail::write_file(page, comparison.html);
  say("The plots are in " + page);
  return {Json::parse(comparison.json), comparison.text};
}

}  // namespace halfstep::app
