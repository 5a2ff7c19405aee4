#include "halfstep/core/json.h"

#include "halfstep/core/check.h"
#include "halfstep/core/file.h"

namespace halfstep::detail {

Json parse_json(std::string_view text) {
  try {
    return Json::parse(text, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
      require(depth <= deepest_json, "its JSON is nested more than {} deep", deepest_json);
      return true;
    });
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

}  // namespace halfstep::detail
