#include "halfstep/apps/data/images/image_tree.h"

#include <algorithm>
#include <map>
#include <regex>
#include <set>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/images/formats/decode.h"
#include "halfstep/apps/data/tables/table.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

/// Whether a link leads to a folder that `path` goes through, or to one above such a folder.
bool leads_back(const fs::path& link) {
  const fs::path target = fs::canonical(link) / "";
  for (fs::path above = fs::absolute(link).parent_path(); above.has_relative_path(); above = above.parent_path()) {
    if ((fs::canonical(above) / "").string().starts_with(target.string())) return true;
  }
  return false;
}

ImageTree scan_once(const fs::path& folder, std::set<fs::path>& followed_links) {
  ImageTree tree{folder};
  for (const fs::path& entry : entries_of(folder)) {
    std::error_code broken;
    if (!fs::is_directory(entry, broken)) {
      (is_image_file(entry) ? tree.images : tree.other_files).push_back(entry);
    } else if (fs::is_symlink(entry) &&
               (leads_back(entry) || !followed_links.insert(fs::canonical(folder) / entry.filename()).second)) {
      tree.other_files.push_back(entry);
    } else {
      ImageTree inner = scan_once(entry, followed_links);
      tree.images.insert(tree.images.end(), inner.images.begin(), inner.images.end());
      tree.other_files.insert(tree.other_files.end(), inner.other_files.begin(), inner.other_files.end());
      if (!inner.images.empty()) tree.folders.push_back(std::move(inner));
    }
  }
  return tree;
}

}  // namespace

ImageTree ImageTree::scan(const fs::path& folder) {
  std::set<fs::path> followed_links;
  return scan_once(folder, followed_links);
}

std::size_t ImageTree::loose() const {
  std::size_t count = images.size();
  for (const ImageTree& folder : folders) count -= folder.images.size();
  return count;
}

std::string ImageTree::description() const {
  std::vector<fs::path> inner;
  std::string text;
  for (std::size_t i = 0; i < std::min<std::size_t>(folders.size(), 12); ++i) {
    inner.clear();
    for (const ImageTree& folder : folders[i].folders) inner.push_back(folder.path);
    text += fmt::format("\n  {}/: {} images{}", folders[i].path.filename().string(), folders[i].images.size(),
                        inner.empty() ? "" : ", with folders " + names_of(inner));
  }
  if (folders.size() > 12) text += fmt::format("\n  {} more folders", folders.size() - 12);
  if (loose() > 0) text += fmt::format("\n  {} images in no folder", loose());
  if (!other_files.empty()) text += "\n  other files: " + names_of(other_files);
  return text.empty() ? "It is empty." : "It holds:" + text;
}

void note_other_files(const ImageTree& tree, std::vector<std::string>& notes) {
  if (!tree.other_files.empty()) {
    notes.push_back(fmt::format("{}: files that are no images are passed over: {} ({})", tree.path.string(),
                                tree.other_files.size(), names_of(tree.other_files)));
  }
}

SplitName split_name(const std::string& name) {
  static const std::regex word("(train(?:ing)?)|(val(?:id(?:ation)?)?|dev)|(test(?:ing)?)|(pred(?:ict(?:ions?)?)?)");
  static const std::regex filler("data|set|images?|imgs?|labels?|split|[^a-z]");
  const std::string lower = ascii_lower(name);
  std::smatch found;
  if (!std::regex_search(lower, found, word)) return {SplitKind::none, lower};
  int group = 1;
  while (!found[group].matched) ++group;
  return {static_cast<SplitKind>(group), std::regex_replace(found.prefix().str() + found.suffix().str(), filler, "")};
}

ImageSource source_of_files(std::string name, std::vector<fs::path> files, const std::vector<std::string>& labels,
                            const std::vector<std::string>& classes) {
  ImageSource source{.name = std::move(name)};
  std::map<std::string, std::int64_t> numbers;
  for (const std::string& label : classes) {
    if (numbers.try_emplace(label, std::ssize(numbers)).second) source.classes.push_back(label);
  }
  for (const std::string& label : labels) source.labels.push_back(numbers.at(label));
  Table table{source.name, {"file"}, 1};
  for (const fs::path& file : files) table.rows.push_back({0, {file.string()}});
  source.table = std::make_shared<Table>(std::move(table));
  source.files = files;
  source.read = [files = std::move(files)](std::int64_t index, std::int64_t least_side) {
    return read_image(files[index], least_side);
  };
  return source;
}

}  // namespace halfstep::data
