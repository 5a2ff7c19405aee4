#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <string_view>

namespace halfstep::detail {

/// Opens a file for binary reading, or throws with the reason.
std::ifstream open_for_reading(const std::filesystem::path& path);
std::string read_file(const std::filesystem::path& path, std::uintmax_t most_bytes = UINTMAX_MAX);

/// Through an AtomicFile.
void write_file(const std::filesystem::path& path, std::string_view bytes);
/// Each file's name, and its bytes. The folder is made if need be.
void write_files(const std::filesystem::path& folder, const std::map<std::string, std::string>& files);
/// With those above it. It returns whether the folder is new.
bool make_folder(const std::filesystem::path& path);

/// An advisory lock on a file, which is made if need be. It ends with the process, however that ends.
class FileLock {
 public:
  FileLock(const std::filesystem::path& path, bool wait);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  /// False if another has it.
  bool is_held() const { return is_held_; }

 private:
  int descriptor_;
  bool is_held_ = false;
};

/// A file that appears whole or not at all. It is written under a temporary name, and until `commit` whatever was at
/// `path` stays as it was.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, std::size_t bytes);
  /// The next `write` goes over the first bytes.
  void rewind();
  void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  std::FILE* file_ = nullptr;
};

}  // namespace halfstep::detail
