#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace halfstep::train {

struct Comparison {
  /// A table for a terminal, with a column for each run.
  std::string text;
  /// A list with an object for each run.
  std::string json;
  /// A page that overlays the runs' curves, by step and by time.
  std::string html;
};

/// Of up to eight runs' folders, which may be unfinished.
Comparison compare_runs(const std::vector<std::filesystem::path>& folders);

}  // namespace halfstep::train
