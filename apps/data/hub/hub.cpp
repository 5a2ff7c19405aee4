// The cache holds, under models--OWNER--NAME:
//
//   refs/main                  the commit
//   blobs/ETAG                 a file's bytes, or ETAG.incomplete while they arrive
//   snapshots/COMMIT/FILE      a link to its blob, made last
//   .no_exist/COMMIT/FILE      says that the commit has no such file
#include "halfstep/apps/data/hub/hub.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <regex>
#include <thread>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/hub/blob.h"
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

/// With `~` and `$NAME` expanded, which a .env file or a container's settings leave as they are.
std::string path_variable(const char* name, const std::string& otherwise) {
  static const std::regex reference(R"(^~(?=/|$)|\$\{(\w+)\}|\$(\w+))");
  std::string rest = variable(name, otherwise);
  std::string path;
  for (std::smatch found; std::regex_search(rest, found, reference); rest = found.suffix()) {
    const std::string named = found.str() == "~" ? "HOME" : found.str(1) + found.str(2);
    path += found.prefix().str() + variable(named.c_str(), found.str());
  }
  return path + rest;
}

std::string without_password(const std::string& url) {
  return std::regex_replace(url, std::regex("^(\\w+://)?.*@"), "$1");
}

/// For a server that is busy: waits as it asks, or longer with each try. It returns whether to try again.
bool wait_for_server(const http::Reply& reply, int tries) {
  constexpr int most_tries = 5;
  constexpr std::int64_t longest_wait = 300;
  if ((reply.status != 429 && reply.status < 500) || tries >= most_tries || reply.retry_after > longest_wait) {
    return false;
  }
  std::this_thread::sleep_for(std::chrono::seconds(reply.retry_after > 0 ? reply.retry_after : 1 << (tries - 1)));
  return true;
}

std::string hub_home() {
  return path_variable("HF_HOME", variable("XDG_CACHE_HOME", variable("HOME", ".") + "/.cache") + "/huggingface");
}

std::string contents_if_any(const fs::path& file) {
  return fs::exists(file) ? std::string(trimmed(detail::read_file(file))) : "";
}

std::string hub_token() {
  return std::string(
      trimmed(variable("HF_TOKEN", contents_if_any(path_variable("HF_TOKEN_PATH", hub_home() + "/token")))));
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
         !has_extension(name, {".safetensors", ".pth", ".pt", ".bin", ".ckpt"}) && !fs::exists(name.substr(0, slash));
}

HubModel::HubModel(std::string id, DownloadProgress progress) : id_(std::move(id)), progress_(std::move(progress)) {
  const std::size_t slash = id_.find('/');
  require(is_plain_name(id_.substr(0, slash)) && is_plain_name(id_.substr(slash + 1)),
          "{}: a model's id has the form owner/name", id_);
  root_ = fs::path(path_variable("HF_HUB_CACHE", hub_home() + "/hub")) /
          ("models--" + (slash == std::string::npos ? id_ : std::string(id_).replace(slash, 1, "--")));
  cached_commit_ = contents_if_any(root_ / "refs/main");
  if (!is_plain_name(cached_commit_)) cached_commit_.clear();
  commit_ = cached_commit_;
  if (is_offline()) why_offline_ = "HF_HUB_OFFLINE forbids a download";
}

std::string HubModel::url_of(const std::string& file) const {
  std::string endpoint = variable("HF_ENDPOINT", "https://huggingface.co");
  if (endpoint.ends_with('/')) endpoint.pop_back();
  return fmt::format("{}/{}/resolve/{}/{}", endpoint, id_, is_current_ ? commit_ : "main", file);
}

bool HubModel::is_cached(const std::string& file) const {
  std::error_code error;
  const fs::path link = folder() / file;
  return !commit_.empty() && fs::exists(link, error) && has_hash(link, fs::read_symlink(link, error).filename());
}

bool HubModel::fetch(const std::string& file) {
  if (fetch_optional(file)) return true;
  if (why_offline_.empty() || fs::exists(root_ / ".no_exist" / commit_ / file)) return false;
  fail(
      "{}: it is no file or folder, its {} is not in the cache, and {}. Give --weights a folder that holds the model, "
      "or train from nothing with --weights none.",
      id_, file, why_offline_);
}

bool HubModel::fetch_optional(const std::string& file) {
  require(is_plain_name(file), "{}: '{}' is no plain name for a file", id_, file);
  if (is_current_ && is_cached(file)) return true;
  if (is_current_ && fs::exists(root_ / ".no_exist" / commit_ / file)) return false;
  try {
    if (why_offline_.empty()) {
      const bool is_there = fetch_online(file);
      if (why_offline_.empty()) return is_there;
    }
  } catch (const Error&) {
    // The commit that was whole must still serve with no network.
    if (!cached_commit_.empty() && commit_ != cached_commit_) detail::write_file(root_ / "refs/main", cached_commit_);
    throw;
  }
  const bool is_sound = is_cached(file);
  require(is_sound || commit_.empty() || !fs::exists(folder() / file),
          "{}: its {} is damaged in the cache, and {}. With a network it is fetched again.", id_, file, why_offline_);
  return is_sound;
}

bool HubModel::fetch_online(const std::string& file) {
  // A cached model serves at once if the Hub is down or busy.
  const bool can_do_without = !is_current_ && !commit_.empty() && fs::exists(folder() / file);
  const long timeout = std::clamp(std::strtol(variable("HF_HUB_ETAG_TIMEOUT", "10").c_str(), nullptr, 10), 1L, 3600L);
  http::Reply reply = http::head(url_of(file), hub_token(), timeout);
  for (int tries = 1; !can_do_without && wait_for_server(reply, tries); ++tries) {
    reply = http::head(url_of(file), hub_token(), timeout);
  }
  const std::string shown = without_password(url_of(file));
  const bool is_absent = reply.status == 404 && (is_current_ || reply.headers["x-error-code"] == "EntryNotFound");
  if (is_absent && is_current_) {
    std::error_code read_only;
    fs::create_directories(root_ / ".no_exist" / commit_, read_only);
    std::ofstream(root_ / ".no_exist" / commit_ / file).flush();
  }
  if (is_absent) return false;
  if (!reply.failure.empty() || reply.status >= 400) {
    const std::string cause = reply.failure.empty() ? fmt::format("HTTP {}", reply.status) : reply.failure;
    why_offline_ = fmt::format("the Hub cannot be reached: {} ({}). Check the network", cause, shown);
    if (can_do_without) return false;
    require(
        reply.status != 401 && reply.status != 403 && reply.status != 404,
        "{}: it is no file or folder, and the Hub has no such model that you may read ({}). Check the id or, if the "
        "model is private or gated, set HF_TOKEN.",
        id_, cause);
    require(!is_current_, "{}: its {} is not in the cache, and {}.", id_, file, why_offline_);
    return false;
  }

  const std::string commit = is_current_ ? commit_ : reply.headers["x-repo-commit"];
  std::string etag = either(reply, "x-linked-etag", "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  const std::string size = either(reply, "x-linked-size", "content-length");
  require(is_plain_name(commit) && is_plain_name(etag) && !size.empty(),
          "{}: the answer lacks the X-Repo-Commit, ETag or size that a Hub gives. Is HF_ENDPOINT right?", shown);
  commit_ = commit;
  is_current_ = true;
  if (commit_ == cached_commit_ && is_cached(file)) return true;

  const fs::path locks = root_.parent_path() / ".locks" / root_.filename();
  for (const fs::path& path : {locks, root_ / "blobs", root_ / "refs", folder()}) detail::make_folder(path);
  const detail::FileLock lock(locks / (etag + ".lock"), /*wait=*/true);
  const fs::path blob = root_ / "blobs" / etag;
  if (!fs::exists(blob) || !has_hash(blob, etag)) download(file, blob, std::strtoll(size.c_str(), nullptr, 10));
  std::error_code absent;
  if (const fs::path target = fs::path("../../blobs") / etag; fs::read_symlink(folder() / file, absent) != target) {
    fs::remove(folder() / file);
    fs::create_symlink(target, folder() / file);
  }
  detail::write_file(root_ / "refs/main", commit_);
  return true;
}

void HubModel::download(const std::string& file, const fs::path& blob, std::int64_t size) const {
  const fs::path partial = blob.string() + ".incomplete";
  const auto held = [&] { return fs::exists(partial) ? static_cast<std::int64_t>(fs::file_size(partial)) : -1; };
  // What an earlier process left may be the damaged part, so a wrong hash gets one more try from the start.
  for (int round = 0; round < 2; ++round) {
    // It goes on for as long as its tries bring more.
    for (int idle_tries = 0; held() < size;) {
      const std::int64_t before = std::max<std::int64_t>(held(), 0);
      const http::Reply reply = http::get_rest(url_of(file), hub_token(), partial, [&](std::int64_t bytes) {
        if (progress_) progress_(file, bytes, size);
      });
      idle_tries += held() > before ? 0 : 1;
      require(held() >= size || wait_for_server(reply, std::max(idle_tries, 1)) || idle_tries < 3,
              "{}: the download of {} stopped at {} of {} bytes: {}. The same command will resume it.", id_, file,
              held(), size,
              reply.status >= 400 || reply.failure.empty() ? fmt::format("HTTP {}", reply.status) : reply.failure);
    }
    if (held() == size && has_hash(partial, blob.filename())) return fs::rename(partial, blob);
    fs::remove(partial);
  }
  fail(
      "{}: {} arrived damaged twice: it does not have the hash that the Hub gives, and was not kept. Check the mirror "
      "or the proxy.",
      id_, file);
}

}  // namespace halfstep::data
