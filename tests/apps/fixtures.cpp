#include "halfstep/tests/apps/fixtures.h"

#include <leptonica/allheaders.h>
#include <png.h>
#include <zlib.h>

#include <cstdio>
#include <cstdlib>

// This needs <cstdio> before it.
#include <jpeglib.h>

#include "halfstep/core/io/file.h"

namespace test {

std::string idx_bytes(const hs::Shape& shape, const std::string& values) {
  std::string bytes = {0, 0, 8, static_cast<char>(shape.size())};
  for (const std::int64_t size : shape) {
    for (int shift = 24; shift >= 0; shift -= 8) bytes += static_cast<char>(size >> shift);
  }
  return bytes + values;
}

std::string gzipped(const std::string& bytes) {
  const TemporaryFolder folder;
  gzFile file = gzopen((folder / "a.gz").c_str(), "wb");
  gzwrite(file, bytes.data(), bytes.size());
  gzclose(file);
  return hs::detail::read_file(folder / "a.gz");
}

std::string png_bytes(const hs::data::Image& image, bool linear) {
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  png.height = image.height;
  png.width = image.width;
  png.format = linear ? PNG_FORMAT_LINEAR_RGB : PNG_FORMAT_RGB;
  std::vector<std::uint16_t> wide;
  for (const std::uint8_t value : image.pixels) wide.push_back(value * 257);
  const void* values = linear ? static_cast<const void*>(wide.data()) : image.pixels.data();
  std::string bytes(3 * image.pixels.size() + 1000, '\0');
  png_alloc_size_t size = bytes.size();
  REQUIRE(png_image_write_to_memory(&png, bytes.data(), &size, 0, values, 0, nullptr) != 0);
  return bytes.substr(0, size);
}

std::string jpeg_bytes(const hs::data::Image& image) {
  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  unsigned char* buffer = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &buffer, &size);
  info.image_height = image.height;
  info.image_width = image.width;
  info.input_components = 3;
  info.in_color_space = JCS_RGB;
  jpeg_set_defaults(&info);
  jpeg_start_compress(&info, TRUE);
  for (std::int64_t y = 0; y < image.height; ++y) {
    auto* row = const_cast<JSAMPROW>(&image.pixels[y * image.width * 3]);
    jpeg_write_scanlines(&info, &row, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  std::string bytes(reinterpret_cast<const char*>(buffer), size);
  std::free(buffer);
  return bytes;
}

std::string leptonica_bytes(const hs::data::Image& image, int format) {
  PIX* pix = pixCreate(static_cast<int>(image.width), static_cast<int>(image.height), 32);
  for (std::size_t i = 0; i < image.pixels.size() / 3; ++i) {
    composeRGBPixel(image.pixels[3 * i], image.pixels[3 * i + 1], image.pixels[3 * i + 2], pixGetData(pix) + i);
  }
  l_uint8* data = nullptr;
  std::size_t size = 0;
  format == IFF_WEBP ? pixWriteMemWebP(&data, &size, pix, 100, /*lossless=*/1) : pixWriteMem(&data, &size, pix, format);
  std::string bytes(reinterpret_cast<const char*>(data), size);
  lept_free(data);
  pixDestroy(&pix);
  return bytes;
}

std::string transparent_gif() {
  using namespace std::string_literals;
  return "GIF89a\2\0\1\0\x80\0\0"s + std::string(6, '\0') + "!\xf9\4\1\0\0\0\0,\0\0\0\0\2\0\1\0\0\2\2\x44\x0a\0;"s;
}

std::string with_orientation(const std::string& jpeg, int orientation) {
  using namespace std::string_literals;
  const auto segment = [](const std::string& data) {
    return "\xff\xe1\0"s + static_cast<char>(data.size() + 2) + data;
  };
  const std::string exif = "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"s + static_cast<char>(orientation) +
                           std::string(6, '\0');
  return jpeg.substr(0, 2) + segment("<x:xmpmeta/>") + segment(exif) + jpeg.substr(2);
}

hs::data::Image tinted(std::int64_t height, std::int64_t width, int red, int green, int blue) {
  const Tensor colour = hs::tensor(std::vector<std::int64_t>{red, green, blue}, {3});
  return {height, width, (colour + hs::randint(8, {height, width, 3})).to_vector<std::uint8_t>()};
}

}  // namespace test
