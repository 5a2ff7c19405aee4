#include "halfstep/apps/data/images/label_table.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <unordered_map>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/tables/table.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

/// Finds images by their names, with or without their extensions and the folders above them.
class ImageFinder {
 public:
  explicit ImageFinder(const ImageTree& tree) : root_(tree.path) {
    for (const fs::path& image : tree.images) {
      by_name_[class_name(image.filename().string())].push_back(image);
      if (image.has_extension()) by_name_[class_name(image.stem().string())].push_back(image);
    }
  }

  /// Of several, those under the most of the cell's folders, and then those under a folder of the table's `split`.
  std::vector<fs::path> find(std::string cell, SplitKind split) const {
    std::ranges::replace(cell, '\\', '/');
    const fs::path wanted = class_name(cell);
    const auto found = by_name_.find(wanted.filename().string());
    if (found == by_name_.end()) return {};
    if (found->second.size() == 1 && !wanted.has_parent_path()) return found->second;
    std::map<std::pair<int, bool>, std::vector<fs::path>> ranked;
    for (const fs::path& image : found->second) {
      int depth = 0;
      for (fs::path a = wanted.parent_path(), b = image.parent_path();
           a.has_filename() && a.filename() == class_name(b.filename().string());
           a = a.parent_path(), b = b.parent_path()) {
        ++depth;
      }
      const fs::path above = image.parent_path().lexically_relative(root_);
      const auto is_own = [&](const fs::path& part) { return split_name(part.string()).kind == split; };
      ranked[{depth, std::ranges::any_of(above, is_own)}].push_back(image);
    }
    return ranked.rbegin()->second;
  }

  bool knows(std::string cell) const {
    std::ranges::replace(cell, '\\', '/');
    return by_name_.contains(fs::path(class_name(std::string(trimmed(cell)))).filename().string());
  }

 private:
  fs::path root_;
  std::unordered_map<std::string, std::vector<fs::path>> by_name_;
};

/// The one that names the most images, if it does in most rows.
std::optional<std::size_t> find_image_column(const Table& table, const ImageFinder& finder) {
  const std::size_t rows = std::min<std::size_t>(table.rows.size(), 200);
  std::map<std::size_t, std::set<std::string>> named;
  for (std::size_t row = 0; row < rows; ++row) {
    const auto& cells = table.rows[row].cells;
    for (std::size_t i = 0; i < cells.size(); ++i) {
      if (const std::string cell = cells[i].value_or(""); finder.knows(cell)) named[i].insert(cell);
    }
  }
  // pandas' index counts from 0, as files may. It is the first column, so the later of two wins.
  std::optional<std::size_t> best;
  std::size_t most = (rows + 2) / 3;
  for (const auto& [column, cells] : named) {
    if (cells.size() >= most) std::tie(best, most) = std::pair(column, cells.size());
  }
  return best;
}

std::size_t find_label_column(const Table& table, std::size_t images, const ImageOptions& options) {
  if (!options.label_column.empty()) return table.column("--label-column", options.label_column);
  std::vector<std::size_t> others = table.usable_columns();
  std::erase(others, images);
  if (others.size() > 1 && !table.names.empty()) {
    const std::set<std::string> usual = {"label", "labels", "class", "category", "target"};
    std::erase_if(others, [&](std::size_t i) { return !usual.contains(ascii_lower(table.names[i])); });
  }
  require(others.size() == 1, "{}: it is not plain which column has the labels. Choose with --label-column. {}",
          table.file, table.description());
  return others[0];
}

/// Labels that are typed come as "dog", "Dog" and "dog.". Single letters may well differ in case alone.
void check_spelling(const std::string& file, const std::vector<std::string>& labels) {
  std::map<std::string, std::string> spellings;
  for (const std::string& label : std::set(labels.begin(), labels.end())) {
    std::string key = case_folded(label);
    key.erase(key.ends_with(".0") ? key.size() - 2 : key.find_last_not_of(". ") + 1);
    const auto [first, is_new] = spellings.try_emplace(key, label);
    require(is_new || (key.size() <= 2 && !is_number(key)),
            "{}: the labels '{}' and '{}' look like one class. Spell them alike, or give them different names.", file,
            first->second, label);
  }
}

struct Labelled {
  Labelled(Table table, const ImageTree& tree, const ImageFinder& finder, const ImageOptions& options,
           bool has_labels = true)
      : name(table.file) {
    std::optional<std::size_t> images = find_image_column(table, finder);
    if (table.names.empty()) {
      const auto& first = table.rows[table.first_wide_row()].cells;
      table.start_at(table.first_wide_row(),
                     !images || *images >= first.size() || !finder.knows(first[*images].value_or("")));
    }
    if (!options.image_column.empty()) images = table.column("--image-column", options.image_column);
    if (!images) {
      fail("{}: no column names the images under {}. Give their folder with --images. {}", name, tree.path.string(),
           table.description());
    }
    const std::size_t label_column = has_labels ? find_label_column(table, *images, options) : *images;
    notes = table.notes;
    notes.push_back(fmt::format("{}: the images are in {}{}", name, table.name_of(*images),
                                has_labels ? " and the labels in " + table.name_of(label_column) : ""));
    SplitKind own = split_name(table_stem(name)).kind;
    if (own == SplitKind::none) own = has_labels ? SplitKind::train : SplitKind::test;
    const std::vector<Record> all = std::exchange(table.rows, {});
    std::map<fs::path, std::string> known;
    for (const Record& row : all) {
      const std::string cell = table.text(row, *images);
      const std::string label = has_labels ? class_name(table.text(row, label_column)) : "";
      if (has_labels && (cell.empty() || label.empty())) continue;
      const std::vector<fs::path> found = finder.find(cell, own);
      if (found.size() > 1) {
        fail("{}:{}: '{}' may be {} or {}. Give the images' folder with --images.", name, row.line, cell,
             found[0].string(), found[1].string());
      }
      const fs::path file = found.empty() ? tree.path / cell : found[0];  // One that is missing is named when read.
      const auto [earlier, is_new] = known.try_emplace(file, label);
      require(earlier->second == label, "{}:{}: '{}' has the labels '{}' and '{}', and an image can have only one.",
              name, row.line, cell, earlier->second, label);
      if (!is_new && has_labels) continue;
      files.push_back(file);
      labels.push_back(label);
      table.rows.push_back(row);
    }
    require(!files.empty(), "{}: it holds no row with both an image and a label", name);
    check_spelling(name, labels);
    if (files.size() < all.size()) {
      notes.push_back(fmt::format("{}: rows that lack an image or a label, or repeat another, are left out: {}", name,
                                  all.size() - files.size()));
    }
    rows = std::make_shared<Table>(std::move(table));
  }

  bool agrees_with_folders(const ImageTree& tree) const {
    std::map<fs::path, std::string> label_of;
    for (std::size_t i = 0; i < files.size(); ++i) {
      const fs::path folder = *files[i].lexically_relative(tree.path).begin();
      if (label_of.try_emplace(folder, labels[i]).first->second != labels[i]) return false;
    }
    return true;
  }

  std::string name;
  std::vector<fs::path> files;
  std::vector<std::string> labels;
  std::vector<std::string> notes;
  std::shared_ptr<const Table> rows;
};

ImageSplits splits_of(const std::vector<Labelled>& parts, const ImageTree& tree) {
  ImageSplits splits;
  std::set<fs::path> unused(tree.images.begin(), tree.images.end());
  for (const Labelled& part : parts) {
    const std::set<std::string> classes(part.labels.begin(), part.labels.end());
    ImageSource& source = &part == parts.data() ? splits.train : splits.validation.emplace();
    source = source_of_files(part.name, part.files, part.labels, {classes.begin(), classes.end()});
    source.table = part.rows;
    splits.notes.insert(splits.notes.end(), part.notes.begin(), part.notes.end());
    for (const fs::path& file : part.files) unused.erase(file);
  }
  if (!unused.empty()) {
    splits.notes.push_back(fmt::format("{}: images that no row names are passed over: {}, such as {}",
                                       tree.path.string(), unused.size(), unused.begin()->string()));
  }
  return splits;
}

}  // namespace

ImageSplits open_label_table(const fs::path& file, const ImageOptions& options, bool has_labels) {
  const fs::path own_folder = file.has_parent_path() ? file.parent_path() : ".";
  const ImageTree tree = ImageTree::scan(options.images.empty() ? own_folder : options.images);
  return splits_of({Labelled(read_table(file, options.table), tree, ImageFinder(tree), options, has_labels)}, tree);
}

std::optional<ImageSplits> open_label_tables(const ImageTree& tree, const std::vector<fs::path>& tables,
                                             const ImageOptions& options, bool may_be_classes) {
  if (tables.empty()) return std::nullopt;
  const ImageTree searched = options.images.empty() ? tree : ImageTree::scan(options.images);
  const ImageFinder finder(searched);
  std::vector<Labelled> train;
  std::vector<Labelled> held;
  for (const fs::path& file : tables) {
    const SplitKind kind = split_name(table_stem(file)).kind;
    const bool is_held = kind == SplitKind::validation || kind == SplitKind::test;
    bool names_images = false;
    try {
      const Table table = read_table(file, options.table);
      names_images = find_image_column(table, finder).has_value();
      if (!names_images) continue;
      const Labelled labelled(table, searched, finder, options);
      is_held ? held.insert(kind == SplitKind::test ? held.end() : held.begin(), labelled)
              : train.insert(train.end(), labelled);
    } catch (const Error&) {
      // Beside class folders, or for a test split, a table may well have no labels. A README is no table at all.
      const bool is_needed = names_images || has_extension(file, {".csv", ".tsv"});
      if (is_needed && !may_be_classes && kind != SplitKind::test) throw;
    }
  }
  if (train.empty()) return std::nullopt;
  if (may_be_classes && train[0].agrees_with_folders(searched)) return std::nullopt;
  require(!may_be_classes,
          "{}: its folders may be the classes, but {} gives other labels. Give --data that table, or --class-folders.",
          tree.path.string(), train[0].name);
  if (train.size() > 1) {
    fail("{}: both {} and {} label its images. Give --data one of them.", tree.path.string(), train[0].name,
         train[1].name);
  }
  if (!held.empty()) train.push_back(held[0]);
  return splits_of(train, searched);
}

}  // namespace halfstep::data
