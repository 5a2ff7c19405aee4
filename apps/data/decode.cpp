#include <png.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <string>
#include <string_view>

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

Image blank(std::int64_t height, std::int64_t width, int channels) {
  require(static_cast<double>(height) * static_cast<double>(width) <= most_pixels,
          "it has {} by {} pixels, and the limit is {} million. Scale it down.", width, height, most_pixels / 1e6);
  return {height, width, std::vector<std::uint8_t>(height * width * channels)};
}

/// JPEG files store their inks inverted.
void cmyk_to_rgb(Image& image) {
  const std::int64_t count = image.height * image.width;
  for (std::int64_t i = 0; i < count; ++i) {
    const int key = image.pixels[4 * i + 3];
    for (int c = 0; c < 3; ++c) {
      image.pixels[3 * i + c] = static_cast<std::uint8_t>((image.pixels[4 * i + c] * key + 127) / 255);
    }
  }
  image.pixels.resize(3 * count);
}

// Both libraries report errors by a long jump, so all that must survive one is a member.

/// It gives the stored values, as other frameworks' readers do. libpng's simpler interface would correct them for
/// gamma.
class PngDecoder {
 public:
  PngDecoder() = default;
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Image decode(const std::string& bytes) {
    rest_ = bytes;
    require(info_ != nullptr, "libpng could not start");
    if (setjmp(png_jmpbuf(png_)) != 0) fail("it is a damaged PNG file: {}", message_);

    png_set_read_fn(png_, this, read_bytes);
    png_read_info(png_, info_);
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_strip_alpha(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    image_ = blank(png_get_image_height(png_, info_), png_get_image_width(png_, info_), 3);
    for (std::int64_t row = 0; row < passes * image_.height; ++row) {
      png_read_row(png_, &image_.pixels[row % image_.height * image_.width * 3], nullptr);
    }
    return std::move(image_);
  }

 private:
  static void read_bytes(png_structp png, png_bytep out, std::size_t count) {
    std::string_view& rest = static_cast<PngDecoder*>(png_get_io_ptr(png))->rest_;
    if (rest.size() < count) png_error(png, "it is cut short");
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(out), count));
  }

  static void give_up(png_structp png, png_const_charp message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->message_ = message;
    png_longjmp(png, 1);
  }

  static void ignore(png_structp /*png*/, png_const_charp /*warning*/) {}

  std::string message_;
  std::string_view rest_;
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, give_up, ignore);
  png_infop info_ = png_create_info_struct(png_);
  Image image_;
};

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
    image_ = blank(info_.image_height, info_.image_width, std::max(info_.num_components, 3));
    jpeg_start_decompress(&info_);
    while (info_.output_scanline < info_.output_height) {
      JSAMPROW row = &image_.pixels[info_.output_scanline * image_.width * info_.output_components];
      jpeg_read_scanlines(&info_, &row, 1);
    }
    if (info_.out_color_space == JCS_CMYK) cmyk_to_rgb(image_);
    return std::move(image_);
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
    if (bytes.starts_with("\x89PNG")) return PngDecoder().decode(bytes);
    if (bytes.starts_with("\xff\xd8")) return JpegDecoder().decode(bytes);
    fail("it is neither a JPEG nor a PNG file. Convert or remove it.");
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace halfstep::data
