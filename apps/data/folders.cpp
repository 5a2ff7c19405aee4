#include "halfstep/apps/data/folders.h"

#include <algorithm>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {

namespace fs = std::filesystem;

std::string lower_name(const fs::path& path) { return ascii_lower(path.filename().string()); }

bool has_extension(const fs::path& file, std::initializer_list<std::string_view> extensions) {
  return std::ranges::count(extensions, ascii_lower(file.extension().string())) > 0;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = lower_name(entry.path());
    if (!name.starts_with('.') && name != "__macosx" && name != "@eadir" && name != "lost+found" &&
        name != "thumbs.db" && name != "desktop.ini") {
      entries.push_back(entry.path());
    }
  }
  require(!error, "{}: the folder cannot be read: {}", folder.string(), error.message());
  std::ranges::sort(entries);
  return entries;
}

std::string names_of(const std::vector<fs::path>& paths) {
  std::vector<std::string> names;
  names.reserve(paths.size());
  for (const fs::path& path : paths) names.push_back(path.filename().string());
  return names.empty() ? "nothing" : list_of(names);
}

SplitPaths find_splits(const std::vector<fs::path>& candidates,
                       const std::function<std::string(const fs::path&)>& split_of) {
  const auto first_of = [&](std::initializer_list<const char*> names) -> std::optional<fs::path> {
    for (const char* name : names) {
      const auto found = std::ranges::find(candidates, name, split_of);
      if (found != candidates.end()) return *found;
    }
    return std::nullopt;
  };
  return {first_of({"train", "training"}), first_of({"val", "valid", "validation", "dev", "test", "testing", "t10k"})};
}

}  // namespace halfstep::data
