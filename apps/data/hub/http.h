// The two requests that a download takes, through libcurl. A token goes only to the host that was asked, never to
// another that it redirects to.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace halfstep::data::http {

struct Reply {
  long status = 0;
  /// By their names in lower case.
  std::map<std::string, std::string> headers = {};
  /// Why there was no whole answer, if there was none.
  std::string failure = {};
  /// In seconds, or 0.
  std::int64_t retry_after = 0;
};

/// It follows redirects to the same host, until one describes a large file. Their headers add up.
Reply head(std::string url, const std::string& token, long timeout_seconds);

/// Appends to `file` what it still lacks, and tells `progress` of its size. It follows all redirects.
Reply get_rest(const std::string& url, const std::string& token, const std::filesystem::path& file,
               const std::function<void(std::int64_t bytes)>& progress);

}  // namespace halfstep::data::http
