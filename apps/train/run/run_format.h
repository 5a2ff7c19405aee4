// The files of a run, which docs/runs.md describes.
#pragma once

#include <filesystem>
#include <map>

#include "halfstep/core/check.h"
#include "halfstep/core/io/json.h"

namespace halfstep::train {

using detail::Json;

inline constexpr const char* state_name = "state.safetensors";
inline constexpr const char* metrics_name = "metrics.jsonl";
inline constexpr const char* report_name = "report.html";
inline constexpr const char* summary_name = "summary.json";

/// Their bytes, by their names.
using Files = std::map<std::string, std::string>;

inline bool is_file_name(const std::string& name) {
  return !name.empty() && name[0] != '.' && name.find('/') == std::string::npos;
}

/// What an AtomicFile that was killed leaves: NAME.1234abcd.partial.
inline bool is_partial(const std::filesystem::path& file) {
  const std::string number = file.stem().extension().string();
  return file.extension() == ".partial" && number.size() == 9 &&
         number.find_first_not_of(".0123456789abcdef") == std::string::npos;
}

inline constexpr const char* version_key = "halfstep_format";
inline constexpr int format_version = 2;

/// On one line unless `indent` is given. Bytes that are not UTF-8 become U+FFFD.
inline std::string dump(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

inline Json json_of(const MemoryUse& use) {
  return {{"weights", use.weights},         {"gradients", use.gradients},   {"optimizer_state", use.optimizer_state},
          {"activations", use.activations}, {"workspaces", use.workspaces}, {"cache", use.cache}};
}

/// JSON has only null for a number that is not finite.
inline double number_in(const Json& value) { return value.is_null() ? NAN : value.get<double>(); }

inline void require_known_format(const Json& object) {
  const Json version = object.value(version_key, Json());
  require(version.is_number_integer(), "it is damaged: its {} is no number", version_key);
  require(version <= format_version,
          "it has format {}, and this halfstep reads up to {}. It is left as it is; use a newer halfstep.",
          dump(version), format_version);
}

}  // namespace halfstep::train
