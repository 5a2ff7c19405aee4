// Which of a folder's folders are splits, and which are classes. docs/data.md has the rules.
#pragma once

#include "halfstep/apps/data/images/image_source.h"

namespace halfstep::data {

ImageSplits open_image_folder(const std::filesystem::path& root, const ImageOptions& options);

}  // namespace halfstep::data
