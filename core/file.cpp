#include "halfstep/core/file.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <iterator>
#include <random>

#include "halfstep/core/check.h"

namespace halfstep::detail {

std::ifstream open_for_reading(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("{}: cannot be read: {}", path.string(), std::strerror(errno));
  require(std::filesystem::is_regular_file(path), "{}: cannot be read: it is not a file", path.string());
  return file;
}

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file = open_for_reading(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      temporary_(fmt::format("{}.{:08x}.partial", path_.string(), std::random_device()())),
      file_(std::fopen(temporary_.c_str(), "wbx")) {
  check(file_ != nullptr);
}

AtomicFile::~AtomicFile() {
  std::fclose(file_);
  std::remove(temporary_.c_str());
}

void AtomicFile::write(const void* data, std::size_t bytes) {
  if (bytes > 0) check(std::fwrite(data, 1, bytes, file_) == bytes);
}

void AtomicFile::commit() {
  check(std::fflush(file_) == 0 && fsync(fileno(file_)) == 0 && std::rename(temporary_.c_str(), path_.c_str()) == 0);
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) fail("{}: cannot be written: {}. Nothing was changed.", path_.string(), std::strerror(errno));
}

}  // namespace halfstep::detail
