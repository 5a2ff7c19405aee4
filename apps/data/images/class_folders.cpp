#include "halfstep/apps/data/images/class_folders.h"

#include <algorithm>
#include <map>
#include <set>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/images/label_table.h"
#include "halfstep/apps/data/tables/table.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_layout(const ImageTree& tree, const std::string& doubt) {
  fail(
      "{}: {}. Give --data the folder that holds the class folders, or the table of labels, and --valid likewise. If "
      "each folder here is a class, give --class-folders. {}",
      tree.path.string(), doubt, tree.description());
}

std::vector<fs::path> tables_in(const ImageTree& tree) {
  std::vector<fs::path> tables = entries_of(tree.path);
  std::erase_if(tables, [](const fs::path& file) {
    return !is_table_name(file) || table_stem(file).find("submission") != std::string::npos;
  });
  return tables;
}

/// Archives often unpack to a folder with one folder in it, as seg_train/seg_train.
const ImageTree& unwrapped(const ImageTree& top) {
  const ImageTree* tree = &top;
  while (tree->folders.size() == 1 && tree->loose() == 0 && !tree->folders[0].folders.empty() &&
         2 * tree->folders[0].loose() < tree->images.size()) {
    tree = tree->folders.data();
  }
  return *tree;
}

bool has_classes(const ImageTree& tree) { return 2 * tree.loose() < tree.images.size(); }

/// The same folders under two folders are more likely classes under splits, whatever those are called.
void check_not_nested(const ImageTree& tree) {
  std::set<fs::path> seen;
  for (const ImageTree& folder : tree.folders) {
    int shared = 0;
    for (const ImageTree& inner : folder.folders) shared += seen.insert(inner.path.filename()).second ? 0 : 1;
    if (shared >= 2) refuse_layout(tree, "its folders hold folders of the same names, so either may be the classes");
  }
}

ImageSource classes_in(const ImageTree& tree, std::vector<std::string>& notes) {
  if (tree.folders.empty()) refuse_layout(tree, "it has no folder of images for each class");
  std::vector<fs::path> files;
  std::vector<std::string> labels;
  for (const ImageTree& folder : tree.folders) {
    files.insert(files.end(), folder.images.begin(), folder.images.end());
    labels.resize(files.size(), class_name(folder.path.filename().string()));
  }
  if (tree.loose() > 0) {
    notes.push_back(fmt::format("{}: images in no class folder are passed over: {}", tree.path.string(), tree.loose()));
  }
  note_other_files(tree, notes);
  return source_of_files(tree.path.string(), std::move(files), labels, labels);
}

/// A tree's folders by what their names say. One with more to its name, as seg_train, needs a partner, as seg_test.
std::map<SplitKind, std::vector<const ImageTree*>> by_split(const ImageTree& tree) {
  std::vector<SplitName> names;
  std::map<std::string, std::set<SplitKind>> partners;
  for (const ImageTree& folder : tree.folders) {
    const auto& [kind, rest] = names.emplace_back(split_name(folder.path.filename().string()));
    if (kind != SplitKind::none) partners[rest].insert(kind);
  }
  std::map<SplitKind, std::vector<const ImageTree*>> folders;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const bool is_split = names[i].rest.empty() || partners[names[i].rest].size() > 1;
    folders[is_split ? names[i].kind : SplitKind::none].push_back(&tree.folders[i]);
  }
  return folders;
}

ImageSplits open_split_folders(const ImageTree& tree, const ImageTree& train, const ImageTree* validation) {
  ImageSplits splits;
  const auto open = [&](const ImageTree& split) {
    check_not_nested(unwrapped(split));
    return classes_in(unwrapped(split), splits.notes);
  };
  splits.train = open(train);
  if (validation != nullptr) splits.validation = open(*validation);
  for (const ImageTree& folder : tree.folders) {
    if (&folder == &train || &folder == validation) continue;
    splits.notes.push_back(fmt::format("{}: not used: {} images{}", folder.path.string(), folder.images.size(),
                                       has_classes(folder) ? "" : " with no class folders"));
  }
  return splits;
}

ImageSplits open_tree(const ImageTree& tree, const ImageOptions& options) {
  auto folders = by_split(tree);
  const std::vector<const ImageTree*>& train = folders[SplitKind::train];
  std::vector<const ImageTree*> held = folders[SplitKind::validation];
  held.insert(held.end(), folders[SplitKind::test].begin(), folders[SplitKind::test].end());
  const bool has_held_folders = !held.empty();
  std::erase_if(held, [](const ImageTree* folder) { return !has_classes(*folder); });
  const bool has_others = !folders[SplitKind::none].empty();
  if (train.size() > 1) refuse_layout(tree, "several folders are named for training");
  const bool has_split_of_classes = !train.empty() ? has_classes(*train[0]) : !held.empty();

  // A table is asked first, unless the folders leave no doubt.
  if (!has_split_of_classes || tree.folders.size() == 1 ||
      unwrapped(train.empty() ? *held[0] : *train[0]).folders.size() < 2) {
    const bool may_be_classes = tree.folders.size() > 1 && !has_held_folders;
    if (auto labelled = open_label_tables(tree, tables_in(tree), options, may_be_classes)) return std::move(*labelled);
  }
  if (&unwrapped(tree) != &tree) return open_tree(tree.folders[0], options);
  if (has_split_of_classes) {
    if (has_others && (train.empty() || held.empty())) refuse_layout(tree, "its folders may be splits or classes");
    if (train.empty()) return open_split_folders(tree, *held[0], nullptr);
    return open_split_folders(tree, *train[0], held.empty() ? nullptr : held[0]);
  }
  if (has_held_folders) refuse_layout(tree, "its folders are named as splits, but nothing gives their images' labels");
  check_not_nested(tree);
  ImageSplits splits;
  splits.train = classes_in(tree, splits.notes);
  return splits;
}

}  // namespace

ImageSplits open_image_folder(const fs::path& root, const ImageOptions& options) {
  const ImageTree tree = ImageTree::scan(root);
  require(!tree.images.empty(),
          "{}: no images were found. It should hold a folder of images for each class, images and a table of their "
          "labels, IDX files named as MNIST's are, or CIFAR's binary files. {}",
          root.string(), tree.description());
  if (!options.class_folders) return open_tree(tree, options);
  ImageSplits splits;
  splits.train = classes_in(tree, splits.notes);
  return splits;
}

}  // namespace halfstep::data
