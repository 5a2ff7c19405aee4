// Weights that transformers has saved in several files, with an index of them in JSON.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "halfstep/core/check.h"
#include "halfstep/core/io/json.h"

namespace halfstep::detail {

inline std::set<std::string> shards_in(const std::filesystem::path& index) {
  std::set<std::string> names;
  const Json files = read_json(index).value("weight_map", Json::object());
  for (const Json& name : files) {
    require(name.is_string() && name.get<std::string>().find('/') == std::string::npos,
            "{}: its weight_map must name files beside it", index.string());
    names.insert(name.get<std::string>());
  }
  require(!names.empty(), "{}: it has no weight_map", index.string());
  return names;
}

/// `read` takes a file's path.
template <class Read>
StateDict read_shards(const std::filesystem::path& index, const Read& read) {
  StateDict state;
  for (const std::string& name : shards_in(index)) state.merge(read(index.parent_path() / name));
  return state;
}

}  // namespace halfstep::detail
