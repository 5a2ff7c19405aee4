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

/// The files of one commit of a model: the main branch's when it was first fetched. What is cached costs no request.
/// It honours HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE.
class HubModel {
 public:
  explicit HubModel(std::string id, DownloadProgress progress = {});

  /// Brings a file into `folder()`. It returns false if the model has no such file, and throws for any other failure.
  bool fetch(const std::string& file);
  /// Valid after the first `fetch` that returns true.
  std::filesystem::path folder() const { return root_ / "snapshots" / commit_; }

 private:
  void download(const std::string& file, const std::filesystem::path& blob, std::int64_t size) const;
  std::string url_of(const std::string& file) const;

  std::string id_;
  DownloadProgress progress_;
  std::filesystem::path root_;
  std::string commit_;
};

}  // namespace halfstep::data
