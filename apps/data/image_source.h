// Labelled images as they lie on disk.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/apps/data/image.h"

namespace halfstep::data {

struct ImageSource {
  /// For messages.
  std::string name;
  std::vector<std::int64_t> labels = {};
  /// The name of each label. It may be empty for IDX files, which have only numbers.
  std::vector<std::string> classes = {};
  /// Labels are the file's own numbers, and not positions among folders.
  bool numbered = false;
  /// It may be called from several threads.
  std::function<Image(std::int64_t index)> read = {};
};

struct ImageSplits {
  ImageSource train;
  std::optional<ImageSource> validation = {};
};

/// The name by which `open_images` knows the embedded sample: 6,000 training and 1,000 test images of Fashion-MNIST.
inline constexpr const char* sample_name = "fashion-mnist-sample";

/// Opens a folder of class folders, perhaps under `train` and `val`; a folder of IDX files; one IDX file of images; or
/// the sample. With a single split, that is `train`.
ImageSplits open_images(const std::filesystem::path& path);

}  // namespace halfstep::data
