// Image files for the tests, written by the libraries that other people's tools use.
#pragma once

#include <string>

#include "halfstep/apps/data/images/image.h"
#include "halfstep/tests/support.h"

namespace test {

std::string idx_bytes(const hs::Shape& shape, const std::string& values);
std::string gzipped(const std::string& bytes);
/// With `linear` it declares a gamma of 1, and has 16 bits for each value.
std::string png_bytes(const hs::data::Image& image, bool linear = false);
std::string jpeg_bytes(const hs::data::Image& image);
/// `format` is one of Leptonica's, such as IFF_BMP.
std::string leptonica_bytes(const hs::data::Image& image, int format);
/// Two black pixels, of which the first is transparent.
std::string transparent_gif();
/// Adds EXIF data, behind an XMP block as some editors leave it.
std::string with_orientation(const std::string& jpeg, int orientation);

/// One colour, with a little noise.
hs::data::Image tinted(std::int64_t height, std::int64_t width, int red, int green, int blue);

}  // namespace test
