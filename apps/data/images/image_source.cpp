#include "halfstep/apps/data/images/image_source.h"

#include <algorithm>
#include <utility>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/images/cifar.h"
#include "halfstep/apps/data/images/idx.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

/// The kinds that cannot be decoded are among them, so that they are reported and not passed over.
bool is_named_image(const fs::path& file) {
  return has_extension(file, {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".heic", ".heif", ".avif", ".webp", ".bmp",
                              ".gif", ".tif", ".tiff"});
}

void find_images(const fs::path& folder, std::vector<fs::path>& files) {
  for (const fs::path& entry : entries_of(folder)) {
    if (fs::is_directory(entry)) {
      find_images(entry, files);
    } else if (is_named_image(entry)) {
      files.push_back(entry);
    }
  }
}

ImageSource open_class_folders(const fs::path& root) {
  ImageSource source{.name = root.string()};
  std::vector<fs::path> files;
  for (const fs::path& folder : entries_of(root)) {
    if (fs::is_directory(folder)) find_images(folder, files);
    if (files.size() == source.labels.size()) continue;
    source.labels.resize(files.size(), std::ssize(source.classes));
    source.classes.push_back(folder.filename().string());
  }
  require(!files.empty(),
          "{}: no images were found. It should hold a folder of JPEG or PNG files for each class, IDX files named as "
          "MNIST's are, or CIFAR's binary files.",
          root.string());
  source.read = [files = std::move(files)](std::int64_t index, std::int64_t least_side) {
    return read_image(files[index], least_side);
  };
  return source;
}

bool is_idx_of(const fs::path& path, const std::string& kind) {
  const std::string name = lower_name(path);
  return name.find(kind) != std::string::npos && name.find("idx") != std::string::npos && fs::is_regular_file(path);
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

ImageSplits open_splits(const fs::path& train, const std::optional<fs::path>& validation,
                        ImageSource (*open)(const fs::path&)) {
  return {open(train), validation ? std::optional(open(*validation)) : std::nullopt};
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
  return open_splits(*train, validation, open_idx);
}

}  // namespace

ImageSplits open_images(const fs::path& path) {
  if (path == sample_name) return embedded_sample();
  require(fs::exists(path), "{}: there is no such file or folder", path.string());
  if (std::optional<ImageSplits> cifar = open_cifar(path)) return std::move(*cifar);
  if (!fs::is_directory(path)) {
    require(is_idx_of(path, "images"),
            "{}: a single file must be one of CIFAR's .bin files, or an IDX file of images named as MNIST's are "
            "(train-images-idx3-ubyte). For JPEG and PNG files, give the folder that holds the class folders.",
            path.string());
    return {open_idx(path)};
  }
  std::vector<fs::path> idx_files;
  std::vector<fs::path> folders;
  for (const fs::path& entry : entries_of(path)) {
    if (is_idx_of(entry, "images")) idx_files.push_back(entry);
    // A split holds class folders, whereas a class called "train" holds images.
    if (fs::is_directory(entry) &&
        std::ranges::any_of(entries_of(entry), [](const fs::path& p) { return fs::is_directory(p); })) {
      folders.push_back(entry);
    }
  }
  if (!idx_files.empty()) return open_idx_folder(path, idx_files);
  const auto [train, validation] = find_splits(folders, lower_name);
  return open_splits(train.value_or(validation.value_or(path)), train ? validation : std::nullopt, open_class_folders);
}

}  // namespace halfstep::data
