// Models from the Hugging Face Hub, in the cache that its own library uses, so that each finds the other's downloads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace halfstep::data {

/// Whether a `--weights` that is no file or folder has the form of a model's id, such as google-t5/t5-small.
bool is_model_id(const std::string& name);

using DownloadProgress = std::function<void(const std::string& file, std::int64_t bytes, std::int64_t total)>;

/// The files of one commit of a model: the main branch's or, if the Hub cannot be reached, the cached one. Each file is
/// checked against the Hub's hash, when it arrives and when it is taken from the cache. It honours HF_HOME,
/// HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE.
class HubModel {
 public:
  explicit HubModel(std::string id, DownloadProgress progress = {});

  /// Brings a file into `folder()`. It returns false if the model has no such file, and throws for any other failure.
  bool fetch(const std::string& file);
  /// The same for a file that a model may lack. With no network, one that is not cached counts as absent.
  bool fetch_optional(const std::string& file);
  /// Valid after the first `fetch` that returns true.
  std::filesystem::path folder() const { return root_ / "snapshots" / commit_; }

 private:
  bool is_cached(const std::string& file) const;
  bool fetch_online(const std::string& file);
  void download(const std::string& file, const std::filesystem::path& blob, std::int64_t size) const;
  std::string url_of(const std::string& file) const;

  std::string id_;
  DownloadProgress progress_;
  std::filesystem::path root_;
  /// The one that refs/main named at the start, if any.
  std::string cached_commit_;
  std::string commit_;
  /// Whether the Hub has said which commit is main.
  bool is_current_ = false;
  std::string why_offline_;
};

}  // namespace halfstep::data
