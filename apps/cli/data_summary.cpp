#include "halfstep/apps/cli/data_summary.h"

#include <fmt/format.h>

namespace halfstep::app {

void DataSummary::add_split(const std::string& role, const std::string& origin, std::size_t examples, const Json& more,
                            const std::string& text) {
  Json& split = json_["splits"][role] = {{"from", origin}, {"examples", examples}};
  split.update(more);
  splits_ += fmt::format("\n  {}: {} from {}\n    {}", role, examples, printable(origin), text);
}

void DataSummary::add_notes(const std::vector<std::string>& notes) {
  for (const std::string& note : notes) {
    if (std::count(json_["notes"].begin(), json_["notes"].end(), note) == 0) json_["notes"].push_back(note);
  }
}

std::string DataSummary::text() const {
  std::string text = "Data: " + printable(json_["name"]) + splits_;
  for (const Json& note : json_["notes"]) text += "\n  " + printable(note);
  return text;
}

}  // namespace halfstep::app
