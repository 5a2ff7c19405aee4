// A file's bytes in the Hub's cache, which are named by their hash.
#pragma once

#include <filesystem>

namespace halfstep::data {

/// Whether the file has the hash that `etag` is: SHA-256 for a large file, and git's SHA-1 for a small one. Any other
/// kind of tag, as a mirror may give, passes.
bool has_hash(const std::filesystem::path& file, const std::string& etag);

}  // namespace halfstep::data
