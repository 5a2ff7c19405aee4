#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace halfstep::data {

/// Rows of RGB pixels.
struct Image {
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::vector<std::uint8_t> pixels = {};
};

/// Reads a JPEG, PNG, WebP, TIFF, BMP or GIF file, whatever its name, and turns it upright as its EXIF data says. Grey
/// is repeated to three channels, and what is transparent lies on white. A JPEG file whose sides are far above
/// `least_side` is decoded at a half, a quarter or an eighth of its size, which is much faster.
Image read_image(const std::filesystem::path& path, std::int64_t least_side = INT64_MAX);

enum class Filter : std::uint8_t { bilinear, bicubic };

/// Scales the shorter side to `side`, with antialiasing as in Pillow. Of a panorama only the middle is kept, about
/// twice as long as that.
Image resize(const Image& image, std::int64_t side, Filter filter = Filter::bilinear);

}  // namespace halfstep::data
