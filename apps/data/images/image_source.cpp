#include "halfstep/apps/data/images/image_source.h"

#include <utf8proc.h>

#include <algorithm>
#include <memory>
#include <sstream>
#include <utility>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/images/class_folders.h"
#include "halfstep/apps/data/images/formats/cifar.h"
#include "halfstep/apps/data/images/formats/idx.h"
#include "halfstep/apps/data/images/label_table.h"
#include "halfstep/apps/data/tables/table.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

bool is_idx_of(const fs::path& path, const std::string& kind) {
  const std::string name = lower_name(path);
  std::error_code error;
  return name.find(kind) != std::string::npos && name.find("idx") != std::string::npos &&
         fs::is_regular_file(path, error);
}

/// What comes before "images" or "labels" in its name, such as "train-".
std::string idx_split(const fs::path& path, const std::string& kind) {
  const std::string name = lower_name(path);
  return name.substr(0, name.find(kind));
}

ImageSource open_idx(const fs::path& images) {
  const std::string split = idx_split(images, "images");
  const std::vector<fs::path> neighbours = entries_of(images.has_parent_path() ? images.parent_path() : ".");
  const auto labels = std::ranges::find_if(neighbours, [&](const fs::path& path) {
    return is_idx_of(path, "labels") && idx_split(path, "labels") == split;
  });
  require(labels != neighbours.end(), "{}: its labels are missing. They should be beside it, as {}labels-idx1-ubyte.",
          images.string(), split);
  return parse_idx({images.string(), detail::read_file(images)}, {labels->string(), detail::read_file(*labels)});
}

ImageSplits open_idx_folder(const fs::path& root, const std::vector<fs::path>& files) {
  // A file may be there both gzipped and not, but two sets in one folder would make a choice for the user.
  std::vector<std::string> splits;
  splits.reserve(files.size());
  for (const fs::path& file : files) splits.push_back(idx_split(file, "images"));
  splits.erase(std::ranges::unique(splits).begin(), splits.end());
  if (splits.size() == 1) return {open_idx(files[0])};
  const auto sets =
      std::ranges::count_if(splits, [](const std::string& split) { return split.find("train") != std::string::npos; });
  const auto [train, validation] = find_splits(files, [](const fs::path& file) {
    std::string split = idx_split(file, "images");
    if (!split.empty()) split.pop_back();
    return split.substr(split.find_last_of("-_") + 1);
  });
  if (sets != 1 || !train) {
    fail("{}: it holds {} IDX files of images. Choose with --data FILE and --valid FILE.", root.string(),
         splits.size());
  }
  return {open_idx(*train), validation ? std::optional(open_idx(*validation)) : std::nullopt};
}

}  // namespace

ImageSplits open_images(const fs::path& path, const ImageOptions& options) {
  if (path == sample_name) return embedded_sample();
  std::error_code error;
  if (!fs::exists(path, error)) {
    fail("{}: {}", path.string(), error ? error.message() : "there is no such file or folder");
  }
  if (std::optional<ImageSplits> cifar = open_cifar(path)) return std::move(*cifar);
  if (!fs::is_directory(path)) {
    if (is_table_name(path)) return open_label_table(path, options);
    require(
        is_idx_of(path, "images"),
        "{}: a single file must be a table of images and their labels, one of CIFAR's .bin files, or an IDX file of "
        "images named as MNIST's are (train-images-idx3-ubyte). For photos, give the folder of class folders.",
        path.string());
    return {open_idx(path)};
  }
  std::vector<fs::path> idx_files = entries_of(path);
  std::erase_if(idx_files, [](const fs::path& entry) { return !is_idx_of(entry, "images"); });
  return idx_files.empty() ? open_image_folder(path, options) : open_idx_folder(path, idx_files);
}

ImageSplits open_unlabelled(const std::vector<std::string>& paths, const ImageOptions& options) {
  if (paths.size() == 1 && is_table_name(paths[0])) return open_label_table(paths[0], options, /*has_labels=*/false);
  ImageSplits splits;
  std::vector<fs::path> files;
  for (const std::string& path : paths) {
    std::error_code broken;
    const ImageTree tree = fs::is_directory(path, broken) ? ImageTree::scan(path) : ImageTree{path, {path}};
    require(!tree.images.empty(), "{}: no images were found. {}", path, tree.description());
    files.insert(files.end(), tree.images.begin(), tree.images.end());
    note_other_files(tree, splits.notes);
  }
  splits.train = source_of_files(list_of(paths), files, std::vector<std::string>(files.size()), {""});
  return splits;
}

std::string class_name(const std::string& name) {
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> composed(
      utf8proc_NFC(reinterpret_cast<const utf8proc_uint8_t*>(name.c_str())), std::free);
  std::istringstream bytes(name);
  return composed ? reinterpret_cast<const char*>(composed.get()) : read_text(bytes, name, "latin1");
}

}  // namespace halfstep::data
