// Labelled images as they lie on disk.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/apps/data/images/image.h"
#include "halfstep/apps/data/tables/table_options.h"

namespace halfstep::data {

struct Table;

struct ImageSource {
  /// For messages.
  std::string name;
  std::vector<std::int64_t> labels = {};
  /// The name of each label. It may be empty for IDX and CIFAR files, which have only numbers.
  std::vector<std::string> classes = {};
  /// Labels are the file's own numbers, and not positions among folders.
  bool numbered = false;
  /// Small centred glyphs, such as digits, which a mirror or a long shift would ruin.
  bool has_glyphs = false;
  /// It may be called from several threads. `least_side` is as for `read_image`.
  std::function<Image(std::int64_t index, std::int64_t least_side)> read = {};
  /// Empty if the images are not files.
  std::vector<std::filesystem::path> files = {};
  /// For the program's own use: a table with a row for each file.
  std::shared_ptr<const Table> table = {};
};

struct ImageSplits {
  ImageSource train;
  std::optional<ImageSource> validation = {};
  /// What the user should know of how they were found, and what was passed over.
  std::vector<std::string> notes = {};
};

/// What settles a layout that is in doubt.
struct ImageOptions {
  /// Each folder is a class, whatever its name and whatever lies beside it.
  bool class_folders = false;

  /// For a table of labels: where its images are, and its columns by name or by number from 1.
  std::filesystem::path images = {};
  std::string image_column = {};
  std::string label_column = {};
  TableOptions table = {};
};

/// The name by which `open_images` knows the embedded sample: 6,000 training and 1,000 test images of Fashion-MNIST.
inline constexpr const char* sample_name = "fashion-mnist-sample";

/// Opens a folder of class folders, perhaps under `train` and `val`; a table of files and labels, or its folder; a
/// folder of IDX or CIFAR files; one such file; or the sample. With a single split, that is `train`.
ImageSplits open_images(const std::filesystem::path& path, const ImageOptions& options = {});

/// Images with no labels: files, all those under folders, or those that a table names. Every label is 0.
ImageSplits open_unlabelled(const std::vector<std::string>& paths, const ImageOptions& options = {});

/// ImageNet's 1,000 classes in their usual order: each one's WordNet id, and its name.
const std::vector<std::pair<std::string, std::string>>& imagenet_classes();

/// In UTF-8 with composed accents, so that a class is the same on every system. Other bytes are taken for Latin-1.
std::string class_name(const std::string& name);

}  // namespace halfstep::data
