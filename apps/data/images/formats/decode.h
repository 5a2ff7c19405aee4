// What the decoders of images share.
#pragma once

#include <filesystem>
#include <string>

#include "halfstep/apps/data/images/image.h"

namespace halfstep::data {

/// By its extension or, if that is no image's, by its first bytes. The kinds that cannot be decoded count too, so that
/// they are named to the user.
bool is_image_file(const std::filesystem::path& file);

void check_size(std::int64_t height, std::int64_t width);
Image blank(std::int64_t height, std::int64_t width, int channels);
/// From four channels to three.
Image over_background(Image rgba);

/// Their first frame or page.
Image decode_gif(const std::string& bytes);
Image decode_webp_tiff_or_bmp(const std::string& bytes);

}  // namespace halfstep::data
