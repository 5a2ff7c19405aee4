#pragma once

#include <filesystem>
#include <memory>
#include <string>

namespace halfstep::train {

/// Where a run writes, which no other may meanwhile. `fit` makes one; make it yourself to be refused before a slow
/// start. If the run takes no step it leaves nothing behind, so that the same call can be tried again.
class RunFolder {
 public:
  static constexpr const char* weights_name = "model.safetensors";
  static constexpr const char* config_name = "config.json";

  /// Claims `out`, which must be new or empty unless the run resumes; if that is empty, a new runs/NAME-N. Rank 0 does
  /// so, and alone writes. The others learn the path, to resume from it.
  RunFolder(const std::filesystem::path& out, bool resume, const std::string& name = "model");

  const std::filesystem::path& path() const { return path_; }
  /// Whether there is a save to resume from.
  bool has_state() const;

 private:
  class Claim;

  std::filesystem::path path_;
  std::shared_ptr<const Claim> claim_;
};

/// The JSON object in a folder's config.json. It throws if that is damaged, or from a newer halfstep.
std::string read_config(const std::filesystem::path& folder);

}  // namespace halfstep::train
