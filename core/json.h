// JSON from users' files. Not installed, since it includes nlohmann_json.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

namespace halfstep::detail {

using Json = nlohmann::ordered_json;

inline constexpr int deepest_json = 64;

/// It throws an Error that says what is wrong, but not in which file.
Json parse_json(std::string_view text);

/// A file of settings, which holds one object.
Json read_json(const std::filesystem::path& path);

}  // namespace halfstep::detail
