#include "halfstep/core/io/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "halfstep/core/check.h"

namespace halfstep::detail {

std::ifstream open_for_reading(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("{}: cannot be read: {}", path.string(), std::strerror(errno));
  require(std::filesystem::is_regular_file(path), "{}: cannot be read: it is not a file", path.string());
  return file;
}

std::string read_file(const std::filesystem::path& path, std::uintmax_t most_bytes) {
  std::ifstream file = open_for_reading(path);
  const std::uintmax_t size = std::filesystem::file_size(path);
  require(size <= most_bytes, "{}: it has {} bytes, and the limit for such a file is {} MiB", path.string(), size,
          most_bytes >> 20);
  std::string bytes(size, '\0');
  require(file.read(bytes.data(), std::ssize(bytes)).good(), "{}: it could not be read to its end", path.string());
  return bytes;
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes.data(), bytes.size());
  file.commit();
}

void write_files(const std::filesystem::path& folder, const std::map<std::string, std::string>& files) {
  make_folder(folder);
  for (const auto& [name, bytes] : files) write_file(folder / name, bytes);
}

bool make_folder(const std::filesystem::path& path) {
  std::error_code error;
  const bool is_new = std::filesystem::create_directories(path, error);
  require(!error, "{}: the folder cannot be made: {}", path.string(), error.message());
  return is_new;
}

FileLock::FileLock(const std::filesystem::path& path, bool wait)
    : descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail("{}: cannot be written: {}", path.string(), std::strerror(errno));
  // On a file system that has no locks, there is nothing to wait for.
  is_held_ = flock(descriptor_, LOCK_EX | (wait ? 0 : LOCK_NB)) == 0 || errno != EWOULDBLOCK;
}

FileLock::~FileLock() { close(descriptor_); }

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

void AtomicFile::rewind() { check(std::fseek(file_, 0, SEEK_SET) == 0); }

void AtomicFile::commit() {
  check(std::fflush(file_) == 0 && fsync(fileno(file_)) == 0 && std::rename(temporary_.c_str(), path_.c_str()) == 0);
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) fail("{}: cannot be written: {}. Nothing was changed.", path_.string(), std::strerror(errno));
}

}  // namespace halfstep::detail
