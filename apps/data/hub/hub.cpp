// The cache holds, under models--OWNER--NAME:
//
//   refs/main                  the commit
//   blobs/ETAG                 a file's bytes, or ETAG.incomplete while they arrive
//   snapshots/COMMIT/FILE      a link to its blob, made last
#include "halfstep/apps/data/hub/hub.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "halfstep/apps/data/hub/http.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

std::string hub_home() {
  return variable("HF_HOME", variable("XDG_CACHE_HOME", variable("HOME", ".") + "/.cache") + "/huggingface");
}

std::string contents_if_any(const fs::path& file) {
  return fs::exists(file) ? std::string(trimmed(detail::read_file(file))) : "";
}

std::string hub_token() {
  return std::string(trimmed(variable("HF_TOKEN", contents_if_any(variable("HF_TOKEN_PATH", hub_home() + "/token")))));
}

bool is_offline() {
  const std::string value = ascii_lower(variable("HF_HUB_OFFLINE"));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

/// Safe as one part of a path or of a URL.
bool is_plain_name(std::string_view name) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !name.empty() && name[0] != '.' && std::ranges::all_of(name, is_plain);
}

/// A large file is stored elsewhere, and the Hub's redirect to it describes it under the first name.
std::string either(http::Reply& reply, const char* linked, const char* own) {
  if (reply.headers.contains(linked)) return reply.headers[linked];
  return reply.status == 200 ? reply.headers[own] : "";
}

}  // namespace

bool is_model_id(const std::string& name) {
  const std::size_t slash = name.find('/');
  return is_plain_name(name.substr(0, slash)) && is_plain_name(name.substr(slash + 1)) &&
         !name.ends_with(".safetensors") && !fs::exists(name.substr(0, slash));
}

HubModel::HubModel(std::string id, DownloadProgress progress) : id_(std::move(id)), progress_(std::move(progress)) {
  const std::size_t slash = id_.find('/');
  require(is_plain_name(id_.substr(0, slash)) && is_plain_name(id_.substr(slash + 1)),
          "{}: a model's id has the form owner/name", id_);
  root_ = fs::path(variable("HF_HUB_CACHE", hub_home() + "/hub")) /
          ("models--" + (slash == std::string::npos ? id_ : std::string(id_).replace(slash, 1, "--")));
  commit_ = contents_if_any(root_ / "refs/main");
}

std::string HubModel::url_of(const std::string& file) const {
  std::string endpoint = variable("HF_ENDPOINT", "https://huggingface.co");
  if (endpoint.ends_with('/')) endpoint.pop_back();
  return fmt::format("{}/{}/resolve/{}/{}", endpoint, id_, commit_.empty() ? "main" : commit_, file);
}

bool HubModel::fetch(const std::string& file) {
  if (!commit_.empty() && fs::exists(folder() / file)) return true;
  constexpr const char* instead =
      "Give --weights a folder that holds the model, or train from nothing with --weights none.";
  require(!is_offline(), "{}: its {} is not in the cache, and HF_HUB_OFFLINE forbids a download. {}", id_, file,
          instead);
  http::Reply reply = http::head(url_of(file), hub_token());
  require(reply.failure.empty(),
          "{}: it is no file or folder, and the Hub cannot be reached: {} ({}). Check the network. {}", id_,
          reply.failure, url_of(file), instead);
  const bool knows_model = !commit_.empty() || reply.headers["x-error-code"] == "EntryNotFound";
  if (reply.status == 404 && knows_model) return false;
  require(
      reply.status != 401 && reply.status != 403 && reply.status != 404,
      "{}: it is no file or folder, and the Hub has no such model that you may read (HTTP {}). Check the id or, if the "
      "model is private or gated, set HF_TOKEN.",
      id_, reply.status);
  require(reply.status < 400, "{}: the Hub answered HTTP {} for {}. Try again later.", id_, reply.status, url_of(file));

  const std::string commit = commit_.empty() ? reply.headers["x-repo-commit"] : commit_;
  std::string etag = either(reply, "x-linked-etag", "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  const std::string size = either(reply, "x-linked-size", "content-length");
  require(is_plain_name(commit) && is_plain_name(etag) && !size.empty(),
          "{}: the answer lacks the X-Repo-Commit, ETag or size that a Hub gives. Is HF_ENDPOINT right?", url_of(file));
  commit_ = commit;

  const fs::path locks = root_.parent_path() / ".locks" / root_.filename();
  for (const fs::path& path : {locks, root_ / "blobs", root_ / "refs", folder()}) detail::make_folder(path);
  const detail::FileLock lock(locks / (etag + ".lock"), /*wait=*/true);
  if (!fs::exists(root_ / "blobs" / etag)) {
    download(file, root_ / "blobs" / etag, std::strtoll(size.c_str(), nullptr, 10));
  }
  fs::remove(folder() / file);
  fs::create_symlink(fs::path("../../blobs") / etag, folder() / file);
  detail::write_file(root_ / "refs/main", commit_);
  return true;
}

void HubModel::download(const std::string& file, const fs::path& blob, std::int64_t size) const {
  const fs::path partial = blob.string() + ".incomplete";
  const auto held = [&] { return fs::exists(partial) ? static_cast<std::int64_t>(fs::file_size(partial)) : -1; };
  if (held() > size) fs::remove(partial);
  // It goes on for as long as its tries bring more.
  for (int idle_tries = 0; held() != size;) {
    const std::int64_t before = std::max<std::int64_t>(held(), 0);
    const http::Reply reply = http::get_rest(url_of(file), hub_token(), partial, [&](std::int64_t bytes) {
      if (progress_) progress_(file, bytes, size);
    });
    idle_tries += held() > before ? 0 : 1;
    require(held() == size || (held() < size && idle_tries < 3),
            "{}: the download of {} stopped at {} of {} bytes: {}. The same command will resume it.", id_, file, held(),
            size, reply.status >= 400 || reply.failure.empty() ? fmt::format("HTTP {}", reply.status) : reply.failure);
  }
  fs::rename(partial, blob);
}

}  // namespace halfstep::data
