// Downloads, from servers of the test's own on the loopback address.
#include <arpa/inet.h>
#include <openssl/evp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <mutex>
#include <thread>

#include "halfstep/core/check.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

/// Answers each request with what a function makes of its text, and hangs up.
class LocalServer {
 public:
  explicit LocalServer(const std::function<std::string(const std::string&)>& answer) {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t size = sizeof address;
    REQUIRE(bind(socket_, reinterpret_cast<sockaddr*>(&address), size) + listen(socket_, 8) +
                getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &size) ==
            0);
    url_ = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
    thread_ = std::jthread([this, answer] {
      for (int client = 0; (client = accept(socket_, nullptr, nullptr)) >= 0; close(client)) {
        std::string request;
        for (char c = 0; !request.ends_with("\r\n\r\n") && read(client, &c, 1) == 1;) request += c;
        const std::scoped_lock lock(mutex_);
        requests_ += request;
        const std::string reply = answer(request);
        send(client, reply.data(), reply.size(), MSG_NOSIGNAL);
      }
    });
  }
  LocalServer(const LocalServer&) = delete;
  LocalServer& operator=(const LocalServer&) = delete;
  ~LocalServer() {
    hang_up();
    close(socket_);
  }

  const std::string& url() const { return url_; }
  /// It keeps its port, and refuses connections there.
  void hang_up() {
    shutdown(socket_, SHUT_RDWR);
    if (thread_.joinable()) thread_.join();
  }
  /// Since the last call.
  std::string requests() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(requests_, "");
  }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string url_;
  std::mutex mutex_;
  std::string requests_;
  std::jthread thread_;
};

std::string http_reply(const std::string& status, const std::string& headers, std::size_t length) {
  return "HTTP/1.1 " + status + "\r\nConnection: close\r\n" + headers + "Content-Length: " + std::to_string(length) +
         "\r\n\r\n";
}

std::string hash_of(const std::string& bytes, const EVP_MD* kind) {
  std::vector<unsigned char> digest(EVP_MD_size(kind));
  EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, kind, nullptr);
  std::string hex;
  for (const unsigned char byte : digest) hex += fmt::format("{:02x}", byte);
  return hex;
}

}  // namespace

TEST_CASE("R6, R7, R8: downloads are checked, wait for a busy Hub, and follow its main branch", "[program]") {
  Workplace place;
  place.add_t5();
  std::atomic<char> commit = 'a';
  std::atomic<int> busy = 0;
  std::atomic<bool> flips_weights = false;
  std::atomic<bool> flips_config = false;
  LocalServer hub([&](const std::string& request) {
    const std::string path = request.substr(0, request.find(" HTTP/"));
    const std::string name = path.substr(path.rfind('/') + 1);
    const bool is_get = request.starts_with("GET");
    if (busy > 0 && name == "model.safetensors" && is_get == (busy == 1)) {
      return http_reply(busy-- == 1 ? "503 Unavailable" : "429 Too Many Requests", "Retry-After: 1\r\n", 0);
    }
    if (!fs::exists(place.folder / "t5" / name)) {
      return http_reply("404 Not Found", "X-Error-Code: EntryNotFound\r\n", 0);
    }
    if (path.find("/moved/") == std::string::npos) {
      const std::size_t host = request.find("Host: ") + 6;
      return http_reply(
          "307 Temporary Redirect",
          "Location: http://" + request.substr(host, request.find('\r', host) - host) + "/moved/" + name + "\r\n", 0);
    }
    std::string bytes = read_file(place.folder / "t5" / name);
    const bool is_config = name == "config.json";
    const std::string tag = is_config ? hash_of("blob " + std::to_string(bytes.size()) + '\0' + bytes, EVP_sha1())
                                      : hash_of(bytes, EVP_sha256());
    if (is_config ? flips_config.load() : flips_weights && name == "model.safetensors") bytes[bytes.size() - 5] ^= 1;
    return http_reply("200 OK", std::string("X-Repo-Commit: ") + commit.load() + "\r\nETag: \"" + tag + "\"\r\n",
                      bytes.size()) +
           (is_get ? bytes : "");
  });
  place.variables = {{"HOME", place.folder / "home"},
                     {"HF_HOME", "~/hf"},
                     {"HF_ENDPOINT", "http://me:made-up@" + hub.url().substr(7)},
                     {"no_proxy", "*"}};
  const std::string command = "t5 eval --data pairs.tsv --max-target-length 4 --json --weights ";
  const fs::path cached = place.folder / "home/hf/hub/models--me--small/snapshots/a/model.safetensors";

  for (std::atomic<bool>* flips : {&flips_config, &flips_weights}) {
    *flips = true;
    place.check_refused(command + "me/small", 1, {"arrived damaged"});
    CHECK_FALSE(fs::exists(cached));
    *flips = false;
  }
  busy = 2;
  const Json first = place.run(command + "t5").json();
  CHECK(place.run(command + "me/small").json() == first);
  CHECK(busy == 0);
  std::fstream(cached, std::ios::in | std::ios::out).seekp(-5, std::ios::end).put('x');
  CHECK(place.run(command + "me/small").json() == first);

  place.add_t5([](hs::StateDict& weights) { weights["shared.weight"] = 2 * weights["shared.weight"]; });
  commit = 'b';
  flips_weights = true;
  place.check_refused(command + "me/small", 1, {"arrived damaged"});
  place.variables["HF_HUB_OFFLINE"] = "1";
  CHECK(place.run(command + "me/small").json() == first);
  place.variables.erase("HF_HUB_OFFLINE");
  flips_weights = false;
  CHECK(place.run(command + "me/small").json() == place.run(command + "t5").json());

  hub.hang_up();
  const std::string errors = place.run(command + "me/other").errors;
  check_contains(errors, {hub.url() + "/me/other"});
  CHECK(errors.find("made-up") == std::string::npos);
}

TEST_CASE("a model is downloaded into the Hub's cache, in pieces if need be, and its token goes to the Hub alone",
          "[program]") {
  Workplace place;
  place.add_t5();
  const std::string weights = read_file(place.folder / "t5/model.safetensors");
  std::atomic<std::size_t> reachable = weights.size() / 2;
  LocalServer store([&](const std::string& request) {
    const std::size_t range = request.find("Range: bytes=");
    const std::size_t from = range == std::string::npos ? 0 : std::stoul(request.substr(range + 13));
    const std::string part = "Content-Range: bytes " + std::to_string(from) + "-" + std::to_string(weights.size() - 1) +
                             "/" + std::to_string(weights.size()) + "\r\n";
    return http_reply(from > 0 ? "206 Partial Content" : "200 OK", from > 0 ? part : "", weights.size() - from) +
           weights.substr(from, reachable - from);
  });
  LocalServer hub([&](const std::string& request) {
    const std::string path = request.substr(0, request.find(" HTTP/"));
    const std::string name = path.substr(path.rfind('/') + 1);
    if (path.find(" /me/small/resolve/") == std::string::npos) return http_reply("401 Unauthorized", "", 0);
    if (!fs::exists(place.folder / "t5" / name)) {
      return http_reply("404 Not Found", "X-Error-Code: EntryNotFound\r\n", 0);
    }
    const std::string bytes = read_file(place.folder / "t5" / name);
    if (name == "model.safetensors") {
      return http_reply("302 Found",
                        "X-Repo-Commit: abc\r\nX-Linked-ETag: \"big\"\r\nX-Linked-Size: " +
                            std::to_string(bytes.size()) + "\r\nLocation: " + store.url() + "/big\r\n",
                        0);
    }
    return http_reply("200 OK", "X-Repo-Commit: abc\r\nETag: \"" + name + "\"\r\n", bytes.size()) +
           (request.starts_with("GET") ? bytes : "");
  });
  place.variables = {
      {"HF_HOME", place.folder / "hf"}, {"HF_ENDPOINT", hub.url()}, {"HF_TOKEN", "made-up"}, {"no_proxy", "*"}};
  const std::string command = "t5 eval --data pairs.tsv --max-target-length 8 --json --weights ";
  const fs::path snapshot = place.folder / "hf/hub/models--me--small/snapshots/abc";

  place.check_refused(command + "me/other", 1, {"me/other", "no such model", "HF_TOKEN"});
  place.check_refused(command + "me/small", 1, {"stopped at " + std::to_string(reachable), "will resume"});
  CHECK_FALSE(fs::exists(snapshot / "model.safetensors"));
  CHECK(store.requests().find("made-up") == std::string::npos);
  check_contains(hub.requests(), {"Bearer made-up"});

  reachable = weights.size();
  const Json expected = place.run(command + "t5").json();
  CHECK(place.run(command + "me/small").json() == expected);
  check_contains(store.requests(), {"Range: bytes=" + std::to_string(weights.size() / 2) + "-"});
  CHECK((read_file(snapshot / "model.safetensors") == weights));

  hub.hang_up();
  CHECK(place.run(command + "me/small").json() == expected);
  place.check_refused(command + "me/other", 1, {"cannot be reached", "network"});
}

}  // namespace test
