#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "halfstep/apps/cli/flags/flags.h"
#include "halfstep/apps/train/train.h"

namespace halfstep::app {

using Json = nlohmann::ordered_json;
using train::printable;
using train::say;
using train::show_progress;

/// A command's result for standard output: `json` with --json, and otherwise `text`.
struct Output {
  Json json;
  std::string text;
};

Output resnet18_train(const Flags& flags);
Output resnet18_eval(const Flags& flags);
Output resnet18_predict(const Flags& flags);
Output resnet18_curvature(const Flags& flags);
Output t5_curvature(const Flags& flags);
Output t5_train(const Flags& flags);
Output t5_eval(const Flags& flags);
Output t5_generate(const Flags& flags);
Output t5_merge(const Flags& flags);
Output compare(const Flags& flags);
Output bench(const Flags& flags);
Output info(const Flags& flags);

template <class T>
Json if_given(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// A folder's config.json, with its keys sorted.
inline Json config_in(const std::filesystem::path& folder) { return nlohmann::json::parse(train::read_config(folder)); }

/// On one line unless `indent` is given. Bytes of a file's name that are not UTF-8 become U+FFFD.
inline std::string dump(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace halfstep::app
