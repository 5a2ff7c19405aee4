// The image files under a folder, and what the names of its folders say.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "halfstep/apps/data/images/image_source.h"

namespace halfstep::data {

struct ImageTree {
  /// Links are followed, but not in circles.
  static ImageTree scan(const std::filesystem::path& folder);

  /// The images that lie in this folder itself.
  std::size_t loose() const;
  /// For messages.
  std::string description() const;

  std::filesystem::path path;
  /// At any depth, sorted.
  std::vector<std::filesystem::path> images = {};
  std::vector<std::filesystem::path> other_files = {};
  /// Those that hold images.
  std::vector<ImageTree> folders = {};
};

void note_other_files(const ImageTree& tree, std::vector<std::string>& notes);

enum class SplitKind : std::uint8_t { none, train, validation, test, unlabelled };

struct SplitName {
  SplitKind kind;
  /// The letters that are left: "seg" of seg_train, and nothing of training_set or trainLabels.
  std::string rest;
};

SplitName split_name(const std::string& name);

/// Each file with its class's name. The classes are numbered in the order of `classes`.
ImageSource source_of_files(std::string name, std::vector<std::filesystem::path> files,
                            const std::vector<std::string>& labels, const std::vector<std::string>& classes);

}  // namespace halfstep::data
