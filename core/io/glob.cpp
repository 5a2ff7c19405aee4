#include "halfstep/core/io/glob.h"

#include <fnmatch.h>

#include <algorithm>
#include <utility>

namespace halfstep::detail {
namespace {

bool has_wildcard(const std::string& glob) { return glob.find_first_of("*?[") != std::string::npos; }

/// The fewest edits that make `wanted` a part of `name`.
std::size_t edits_to_find(const std::string& wanted, const std::string& name) {
  std::vector<std::size_t> row(name.size() + 1);
  for (const char letter : wanted) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (name[i - 1] == letter ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return std::ranges::min(row);
}

}  // namespace

bool glob_matches(const std::string& glob, const std::string& name) {
  return glob == name || (has_wildcard(glob) && fnmatch(glob.c_str(), name.c_str(), 0) == 0);
}

bool glob_covers(const std::string& glob, const std::string& name) {
  if (name.starts_with(glob) && name[glob.size()] == '.') return true;
  return glob_matches(glob, name) || (has_wildcard(glob) && glob_matches(glob + ".*", name));
}

std::vector<std::string> by_likeness(const std::string& wanted, std::vector<std::string> names) {
  std::string letters = wanted;
  std::erase(letters, '*');
  std::ranges::stable_sort(
      names, {}, [&](const std::string& name) { return std::pair(edits_to_find(letters, name), name.size()); });
  return names;
}

std::string nearest_names(const std::string& wanted, std::vector<std::string> names) {
  if (names.empty()) return "There are none.";
  names = by_likeness(wanted, std::move(names));
  names.resize(std::min<std::size_t>(names.size(), 3));
  std::string list;
  for (const std::string& name : names) list += (list.empty() ? "'" : ", '") + name + "'";
  return "The nearest names are " + list + ".";
}

}  // namespace halfstep::detail
