#pragma once

#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <string>

#include "halfstep/apps/commands.h"
#include "halfstep/core/file.h"

namespace halfstep::app {

/// Where a training run writes, which no other run may meanwhile. docs/runs.md describes the files.
class RunFolder {
 public:
  static constexpr const char* weights_name = "model.safetensors";
  static constexpr const char* config_name = "config.json";
  static constexpr const char* state_name = "state.safetensors";
  static constexpr const char* report_name = "report.html";
  static constexpr const char* version_key = "halfstep_format";
  static constexpr int format_version = 1;

  /// Claims --out, which must be new or empty unless the run resumes; or a new folder under runs/, named for `model`.
  /// Rank 0 does that, and alone may write. The others learn the path, to resume from it.
  RunFolder(const Flags& flags, const std::string& model);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// A run that took no step leaves nothing, so that the same command can be tried again.
  ~RunFolder();

  const std::filesystem::path& path() const { return path_; }
  bool has_checkpoint() const { return std::filesystem::exists(path_ / state_name); }

  /// Drops what a killed run wrote after its checkpoint, and gives `reader` each record from before it.
  void rewind(std::int64_t metrics_bytes, const std::function<void(const Json&)>& reader);
  /// Appends a line to metrics.jsonl.
  void log(const Json& record);
  std::int64_t metrics_bytes() const;

 private:
  void claim(const Flags& flags, const std::string& model);

  std::filesystem::path path_;
  bool created_ = false;
  std::optional<detail::FileLock> lock_;
  std::ofstream metrics_;
};

/// Throws if it has a version key from a newer halfstep.
void require_known_format(const Json& config);

/// The config.json that a run wrote in `folder`, or null if there is none of ours.
Json read_run_config(const std::filesystem::path& folder);

/// --weights or, for a resumed run, its own folder, so that it does not depend on the first ones still being there.
std::string weights_to_load(const Flags& flags, const RunFolder& folder);

}  // namespace halfstep::app
