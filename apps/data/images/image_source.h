// Labelled images as they lie on disk.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/apps/data/images/image.h"

namespace halfstep::data {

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
};

struct ImageSplits {
  ImageSource train;
  std::optional<ImageSource> validation = {};
};

/// The name by which `open_images` knows the embedded sample: 6,000 training and 1,000 test images of Fashion-MNIST.
inline constexpr const char* sample_name = "fashion-mnist-sample";

/// Opens a folder of class folders, perhaps under `train` and `val`; a folder of IDX or CIFAR files; one such file; or
/// the sample. With a single split, that is `train`.
ImageSplits open_images(const std::filesystem::path& path);

}  // namespace halfstep::data
