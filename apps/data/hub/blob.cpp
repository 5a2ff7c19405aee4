#include "halfstep/apps/data/hub/blob.h"

#include <openssl/evp.h>

#include <array>
#include <memory>

#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {

bool has_hash(const std::filesystem::path& file, const std::string& etag) {
  const bool is_git = etag.size() == 40;
  if ((!is_git && etag.size() != 64) || etag.find_first_not_of("0123456789abcdef") != std::string::npos) return true;
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require(hash && EVP_DigestInit(hash.get(), is_git ? EVP_sha1() : EVP_sha256()) == 1, "OpenSSL could not start");
  std::ifstream stream = detail::open_for_reading(file);
  std::string chunk = fmt::format("blob {}", std::filesystem::file_size(file));
  if (is_git) EVP_DigestUpdate(hash.get(), chunk.c_str(), chunk.size() + 1);
  chunk.resize(1 << 20);
  while (stream.read(chunk.data(), std::ssize(chunk)).gcount() > 0) {
    EVP_DigestUpdate(hash.get(), chunk.data(), stream.gcount());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  EVP_DigestFinal(hash.get(), digest.data(), nullptr);
  std::string hex;
  for (const unsigned char byte : digest) hex += fmt::format("{:02x}", byte);
  return hex.starts_with(etag);
}

}  // namespace halfstep::data
