#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace halfstep::train {

/// Where a run writes, which no other may meanwhile. `fit` makes one; make it yourself to be refused before a slow
/// start. If the run takes no step it leaves nothing behind, so that the same call can be tried again.
class RunFolder {
 public:
  static constexpr const char* weights_name = "model.safetensors";
  static constexpr const char* config_name = "config.json";
  /// Where a program may keep how it was started. It may be there before the first save.
  static constexpr const char* flags_name = "flags.json";

  /// Claims `out`, which must be new or empty unless the run resumes; if that is empty, a new runs/NAME-N. Rank 0 does
  /// so, and alone writes. The others learn the path, to resume from it.
  RunFolder(const std::filesystem::path& out, bool resume, const std::string& name = "model");

  const std::filesystem::path& path() const { return path_; }
  /// Whether there is a save to resume from.
  bool has_state() const;
  /// Writes the weights and the files beside them again from that save, if they are missing or damaged, and returns
  /// their names. It is for a program that reads them before `fit`, and does nothing off rank 0.
  std::vector<std::string> mend() const;

 private:
  class Claim;

  std::filesystem::path path_;
  std::shared_ptr<const Claim> claim_;
};

/// The values of a run's settings, by their keys. There are none before its first save.
std::map<std::string, std::string> read_settings(const std::filesystem::path& folder);

/// The JSON object in a folder's config.json. It throws if that is damaged, or from a newer halfstep.
std::string read_config(const std::filesystem::path& folder);

}  // namespace halfstep::train
