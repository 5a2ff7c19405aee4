// CIFAR's binary form. A record is a label, or CIFAR-100's coarse and fine ones, then 32 by 32 red, green and blue
// bytes.
#pragma once

#include "halfstep/apps/data/images/image_source.h"

namespace halfstep::data {

/// From one of its files, its folder, or the folder that its archive was unpacked in. It gives nothing for other paths.
std::optional<ImageSplits> open_cifar(const std::filesystem::path& path);

}  // namespace halfstep::data
