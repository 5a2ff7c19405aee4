#pragma once

#include <optional>
#include <string>

namespace halfstep::data {

/// How a CSV, TSV or JSON file is written.
struct TableOptions {
  std::string encoding = "UTF-8";
  /// By default, whichever of tab, comma and semicolon fits.
  std::optional<char> delimiter = {};
  /// Whether quotes enclose cells. By default they do, but for a TSV file whose quotes no program would have written.
  std::optional<bool> quoted = {};
  /// Keeps each row as it was, so that results can be written beside it.
  bool keep_rows = false;
};

}  // namespace halfstep::data
