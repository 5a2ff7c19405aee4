// JSON from users' files. Not installed, since it includes nlohmann_json.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

#include "halfstep/core/tensor.h"

namespace halfstep::detail {

using Json = nlohmann::ordered_json;

inline constexpr int deepest_json = 64;

// These throw an Error that says what is wrong, but not in which file.

/// Bounds the stack and the memory that parsing would take.
void require_modest(std::string_view text, std::size_t most_values = 2'000'000);
/// Its keys come sorted.
Json parse_json(std::string_view text);

/// A file of settings, which holds one object.
Json read_json(const std::filesystem::path& path);

/// A setting's value, as a message shows it.
std::string setting_text(const Json& value);

/// As its bytes, so that it can be saved in one file with tensors.
Tensor bytes_to_tensor(std::string_view text);
std::string bytes_from_tensor(const Tensor& bytes);
Tensor json_to_tensor(const Json& value);
Json json_from_tensor(const Tensor& bytes);

}  // namespace halfstep::detail
