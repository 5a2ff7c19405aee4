#include "halfstep/apps/data/hub/http.h"

#include <curl/curl.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data::http {
namespace {

class Request {
 public:
  Request(const std::string& url, const std::string& token) {
    require(curl_ != nullptr, "libcurl could not start");
    set(CURLOPT_URL, url.c_str());
    set(CURLOPT_USERAGENT, "halfstep");
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, 20L);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    const char* patience = std::getenv("HF_HUB_DOWNLOAD_TIMEOUT");
    set(CURLOPT_LOW_SPEED_TIME, patience != nullptr ? std::strtol(patience, nullptr, 10) : 60L);
    set(CURLOPT_HEADERFUNCTION, read_header);
    set(CURLOPT_HEADERDATA, &reply_);
    if (!token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, token.c_str());
    }
    // libcurl's own default is a path on the machine that built it.
    const char* const bundles[] = {std::getenv("REQUESTS_CA_BUNDLE"), std::getenv("CURL_CA_BUNDLE"),
                                   std::getenv("SSL_CERT_FILE"), "/etc/ssl/certs/ca-certificates.crt",
                                   "/etc/pki/tls/certs/ca-bundle.crt"};
    for (const char* bundle : bundles) {
      if (bundle == nullptr || !std::filesystem::exists(bundle)) continue;
      set(CURLOPT_CAINFO, bundle);
      break;
    }
  }

  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  Reply perform() {
    code_ = curl_easy_perform(curl_.get());
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &reply_.status);
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &seconds);
    reply_.retry_after = seconds;
    if (code_ != CURLE_OK) reply_.failure = curl_easy_strerror(code_);
    return reply_;
  }

  CURLcode code() const { return code_; }

  std::string redirect() const {
    const char* url = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &url);
    return url != nullptr ? url : "";
  }

 private:
  static std::size_t read_header(char* data, std::size_t /*one*/, std::size_t size, Reply* reply) {
    const std::string_view line(data, size);
    if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      reply->headers[ascii_lower(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
    }
    return size;
  }

  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  Reply reply_;
  CURLcode code_ = CURLE_OK;
};

/// Its scheme, host and port.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0);
  std::string origin;
  for (const CURLUPart part : {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT}) {
    char* text = nullptr;
    if (curl_url_get(parsed.get(), part, &text, CURLU_DEFAULT_PORT) == CURLUE_OK) origin += ascii_lower(text) + ' ';
    curl_free(text);
  }
  return origin;
}

struct Sink {
  static std::size_t write(char* data, std::size_t /*one*/, std::size_t size, Sink* sink) {
    const std::size_t written = std::fwrite(data, 1, size, sink->file.get());
    if (written < size) sink->error = errno;
    sink->progress(sink->bytes += static_cast<std::int64_t>(written));
    return written;
  }

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file;
  const std::function<void(std::int64_t)>& progress;
  std::int64_t bytes = 0;
  int error = 0;
};

}  // namespace

Reply head(std::string url, const std::string& token, long timeout_seconds) {
  Reply reply;
  for (int redirects = 0;; ++redirects) {
    Request request(url, token);
    request.set(CURLOPT_NOBODY, 1L);
    request.set(CURLOPT_TIMEOUT, timeout_seconds);
    auto earlier = std::move(reply.headers);
    reply = request.perform();
    std::erase_if(earlier, [](const auto& header) { return !header.first.starts_with("x-"); });
    reply.headers.merge(earlier);
    const bool stays = origin_of(request.redirect()) == origin_of(url);
    url = request.redirect();
    if (url.empty() || !stays || reply.headers.contains("x-linked-size") || redirects == 10) return reply;
  }
}

Reply get_rest(const std::string& url, const std::string& token, const std::filesystem::path& file,
               const std::function<void(std::int64_t)>& progress) {
  Sink sink{{std::fopen(file.c_str(), "ab"), std::fclose}, progress};
  if (!sink.file) fail("{}: cannot be written: {}", file.string(), std::strerror(errno));
  sink.bytes = static_cast<std::int64_t>(std::filesystem::file_size(file));
  Request request(url, token);
  request.set(CURLOPT_FOLLOWLOCATION, 1L);
  request.set(CURLOPT_MAXREDIRS, 10L);
  request.set(CURLOPT_FAILONERROR, 1L);  // An error's page must not get into the file.
  request.set(CURLOPT_RESUME_FROM_LARGE, static_cast<curl_off_t>(sink.bytes));
  request.set(CURLOPT_WRITEFUNCTION, Sink::write);
  request.set(CURLOPT_WRITEDATA, &sink);
  Reply reply = request.perform();
  if (std::fflush(sink.file.get()) != 0) sink.error = errno;
  if (sink.error != 0) fail("{}: cannot be written: {}", file.string(), std::strerror(sink.error));
  if (request.code() != CURLE_RANGE_ERROR || sink.bytes == 0) return reply;
  std::filesystem::resize_file(file, 0);  // This server can only start from the beginning.
  return get_rest(url, token, file, progress);
}

}  // namespace halfstep::data::http
