#pragma once

#include <filesystem>
#include <fstream>
#include <functional>

#include "halfstep/apps/train/run/saved_run.h"

namespace halfstep::train {

/// metrics.jsonl, with a record for each step and each validation.
class MetricsLog {
 public:
  /// Drops what a killed run wrote after it saved `progress`, and gives `reader` each record from before that.
  MetricsLog(std::filesystem::path file, const Progress& progress, const std::function<void(const Json&)>& reader);

  void append(const Json& record);

 private:
  std::filesystem::path file_;
  std::ofstream stream_;
};

}  // namespace halfstep::train
