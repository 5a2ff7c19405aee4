#include "halfstep/core/io/json.h"

#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::detail {

// The library's own way to do this, a callback, takes quadratic time over a long list of objects.
void require_modest(std::string_view text, std::size_t most_values) {
  int depth = 0;
  std::size_t values = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string && c == '\\') ++i;
    if (!in_string && (c == ']' || c == '}')) depth = std::max(depth - 1, 0);
    if (!in_string && (c == '[' || c == '{')) {
      require(++depth <= deepest_json, "its JSON is nested more than {} deep", deepest_json);
    }
    if (!in_string && (c == ',' || c == '[' || c == '{')) {
      require(++values <= most_values, "its JSON has over {} values, which no real such file does", most_values);
    }
  }
}

Json parse_json(std::string_view text) {
  require_modest(text);
  try {
    return nlohmann::json::parse(text);  // To keep the order would take time quadratic in the keys.
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();
    fail("it is not valid JSON: {:.200}", reason.substr(reason.find("] ") + 2));
  }
}

Json read_json(const std::filesystem::path& path) {
  constexpr std::uintmax_t largest = 16 << 20;
  const std::string text = read_file(path, largest);
  try {
    Json value = parse_json(text);
    require(value.is_object(), "it must hold one JSON object, in braces");
    return value;
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

std::string setting_text(const Json& value) {
  if (value.is_null() || (value.is_array() && value.empty())) return "not given";
  if (value.is_string()) return fmt::format("'{}'", value.get<std::string>());
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Tensor bytes_to_tensor(std::string_view text) {
  Tensor bytes = empty({std::ssize(text)}, uint8, Device::cpu());
  text.copy(static_cast<char*>(bytes.data()), text.size());
  return bytes;
}

std::string bytes_from_tensor(const Tensor& bytes) {
  std::string text(bytes.numel(), '\0');
  bytes.copy_to_host(text.data(), uint8);
  return text;
}

Tensor json_to_tensor(const Json& value) {
  return bytes_to_tensor(value.dump(-1, ' ', false, Json::error_handler_t::replace));
}

Json json_from_tensor(const Tensor& bytes) { return parse_json(bytes_from_tensor(bytes)); }

}  // namespace halfstep::detail
