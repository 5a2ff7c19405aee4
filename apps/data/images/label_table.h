// Images whose labels are in a table of file names, as on Kaggle.
#pragma once

#include <optional>

#include "halfstep/apps/data/images/image_tree.h"

namespace halfstep::data {

/// Its images lie under its own folder, unless the options name another. With no labels, every row is kept.
ImageSplits open_label_table(const std::filesystem::path& file, const ImageOptions& options, bool has_labels = true);

/// From those of `tables` that name images of the tree, or nothing if none does. If the tree's folders
/// `may_be_classes`, it gives nothing for a table that agrees with them, and throws for one that does not.
std::optional<ImageSplits> open_label_tables(const ImageTree& tree, const std::vector<std::filesystem::path>& tables,
                                             const ImageOptions& options, bool may_be_classes);

}  // namespace halfstep::data
