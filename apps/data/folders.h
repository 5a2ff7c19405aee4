// What the readers of images and of text both ask of a folder.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::data {

std::string lower_name(const std::filesystem::path& path);
/// In any letter case.
bool has_extension(const std::filesystem::path& file, std::initializer_list<std::string_view> extensions);

/// Sorted, and without what file managers and notebooks leave behind.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);

/// For a message.
std::string names_of(const std::vector<std::filesystem::path>& paths);

struct SplitPaths {
  std::optional<std::filesystem::path> train;
  /// The test split, if there is no other.
  std::optional<std::filesystem::path> validation;
};

/// Chooses among `candidates` by what `split_of` calls each, such as "train" or "val".
SplitPaths find_splits(const std::vector<std::filesystem::path>& candidates,
                       const std::function<std::string(const std::filesystem::path&)>& split_of);

}  // namespace halfstep::data
