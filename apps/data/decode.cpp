#include <png.h>

#include <csetjmp>
#include <cstdio>
#include <memory>
#include <string>

// This needs <cstdio> before it.
#include <jpeglib.h>
// And this numbers its messages by what jpeglib.h defines.
#include <jerror.h>

#include "halfstep/apps/data/image.h"
#include "halfstep/core/check.h"
#include "halfstep/core/file.h"

namespace halfstep::data {
namespace {

constexpr double most_pixels = 3e8;

/// With room for four channels, which both decoders may need.
Image blank(std::int64_t height, std::int64_t width) {
  require(static_cast<double>(height) * static_cast<double>(width) <= most_pixels,
          "it has {} by {} pixels, and the limit is {} million. Scale it down.", width, height, most_pixels / 1e6);
  return {height, width, std::vector<std::uint8_t>(height * width * 4)};
}

/// Packs pixels of `channels` bytes as RGB. With `inks` they are CMYK, which JPEG files store inverted.
Image to_rgb(Image image, int channels, bool inks) {
  const std::int64_t count = image.height * image.width;
  for (std::int64_t i = 0; channels == 4 && i < count; ++i) {
    const int key = inks ? image.pixels[4 * i + 3] : 255;
    for (int c = 0; c < 3; ++c)
      image.pixels[3 * i + c] = static_cast<std::uint8_t>((image.pixels[4 * i + c] * key + 127) / 255);
  }
  image.pixels.resize(3 * count);
  return image;
}

Image decode_png(const std::string& bytes) {
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  const std::unique_ptr<png_image, void (*)(png_image*)> cleanup(&png, png_image_free);
  const auto check = [&](int succeeded) { require(succeeded != 0, "it is a damaged PNG file: {}", +png.message); };
  check(png_image_begin_read_from_memory(&png, bytes.data(), bytes.size()));
  png.format = PNG_FORMAT_RGBA;
  png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  Image image = blank(png.height, png.width);
  check(png_image_finish_read(&png, nullptr, image.pixels.data(), 0, nullptr));
  return to_rgb(std::move(image), 4, false);
}

/// libjpeg reports errors by a long jump, so all that must survive one is a member.
class JpegDecoder {
 public:
  JpegDecoder() = default;
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&info_); }

  Image decode(const std::string& bytes) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = give_up;
    errors_.emit_message = [](j_common_ptr info, int /*level*/) {
      if (info->err->msg_code == JWRN_JPEG_EOF) give_up(info);  // libjpeg would paint the rest grey.
    };
    if (setjmp(escape_) != 0) fail("it cannot be decoded as JPEG: {}", +message_);

    jpeg_create_decompress(&info_);
    jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_read_header(&info_, TRUE);
    info_.out_color_space = info_.num_components == 4 ? JCS_CMYK : JCS_RGB;
    image_ = blank(info_.image_height, info_.image_width);
    jpeg_start_decompress(&info_);
    while (info_.output_scanline < info_.output_height) {
      JSAMPROW row = &image_.pixels[info_.output_scanline * image_.width * info_.output_components];
      jpeg_read_scanlines(&info_, &row, 1);
    }
    return to_rgb(std::move(image_), info_.output_components, true);
  }

 private:
  [[noreturn]] static void give_up(j_common_ptr info) {
    auto& self = *static_cast<JpegDecoder*>(info->client_data);
    info->err->format_message(info, self.message_);
    std::longjmp(self.escape_, 1);
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  std::jmp_buf escape_{};
  char message_[JMSG_LENGTH_MAX] = {};
  Image image_;
};

}  // namespace

Image read_image(const std::filesystem::path& path) {
  const std::string bytes = detail::read_file(path);
  try {
    if (bytes.starts_with("\x89PNG")) return decode_png(bytes);
    if (bytes.starts_with("\xff\xd8")) return JpegDecoder().decode(bytes);
    fail("it is neither a JPEG nor a PNG file. Convert or remove it.");
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace halfstep::data
