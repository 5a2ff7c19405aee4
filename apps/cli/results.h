// The files that a command writes. --output has a row of results beside each row of the input, as CSV, TSV or JSON
// Lines.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "halfstep/apps/cli/commands.h"
#include "halfstep/apps/data/tables/table.h"
#include "halfstep/core/io/file.h"

namespace halfstep::app {

class ResultTable {
 public:
  /// It is made before the work, so that a file that cannot be written is refused at once.
  explicit ResultTable(const Flags& flags);

  bool is_wanted() const { return !file_.empty(); }
  /// `results` is an object with the same keys in each row.
  void add(std::size_t input_row, Json results) {
    if (is_wanted()) rows_.emplace_back(input_row, std::move(results));
  }
  /// `input` may be null. It returns a line for the user.
  std::string write(const data::Table* input) const;

 private:
  std::filesystem::path file_;
  std::vector<std::pair<std::size_t, Json>> rows_;
};

using detail::write_files;

}  // namespace halfstep::app
