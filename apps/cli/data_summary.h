// What was understood of the data, for the terminal, the report and --json.
#pragma once

#include <string>
#include <vector>

#include "halfstep/apps/cli/commands.h"

namespace halfstep::app {

class DataSummary {
 public:
  explicit DataSummary(const std::string& name = "")
      : json_{{"name", name}, {"splits", Json::object()}, {"notes", Json::array()}} {}

  /// `role` is such as "training" or "scored", and `origin` the file or folder. `text` says what `more` holds.
  void add_split(const std::string& role, const std::string& origin, std::size_t examples, const Json& more,
                 const std::string& text);
  void add_notes(const std::vector<std::string>& notes);

  std::string text() const;
  const Json& json() const { return json_; }

 private:
  Json json_;
  std::string splits_;
};

}  // namespace halfstep::app
