#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include "halfstep/apps/commands.h"
#include "halfstep/nn/module.h"

namespace halfstep::app {

/// Where a training run writes. docs/command-line.md describes the files.
class RunFolder {
 public:
  static constexpr const char* weights_name = "model.safetensors";
  static constexpr const char* config_name = "config.json";
  static constexpr int format_version = 1;

  /// Claims `path`, which must be new or empty; or, if that is "", a new folder under runs/ that is named for `model`.
  RunFolder(const std::string& path, const std::string& model);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// A run that logged nothing leaves the folder empty, so that the same command can be tried again.
  ~RunFolder();

  const std::filesystem::path& path() const { return path_; }

  /// Appends a line to metrics.jsonl.
  void log(const Json& record);
  void save(const nn::Module& model, Json config) const;

 private:
  std::filesystem::path path_;
  bool created_ = false;
  std::ofstream metrics_;
};

/// The config.json that a run wrote in `folder`, or null if there is none of ours.
Json read_run_config(const std::filesystem::path& folder);

}  // namespace halfstep::app
