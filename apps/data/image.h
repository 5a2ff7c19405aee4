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

/// Reads a JPEG or PNG file, whatever its name. Grey is repeated to three channels, and alpha is dropped.
Image read_image(const std::filesystem::path& path);

/// The largest centred square, resized with antialiasing.
Image resize_square(const Image& image, std::int64_t side);

}  // namespace halfstep::data
