#include <libexif/exif-data.h>
#include <png.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

// This needs <cstdio> before it.
#include <jpeglib.h>
// And this numbers its messages by what jpeglib.h defines.
#include <jerror.h>

#include "halfstep/apps/data/images/image.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {
namespace {

constexpr double most_pixels = 3e8;
constexpr std::uintmax_t largest_image_file = 512 << 20;
constexpr std::string_view exif_mark("Exif\0\0", 6);

void check_size(std::int64_t height, std::int64_t width) {
  require(static_cast<double>(height) * static_cast<double>(width) <= most_pixels,
          "it has {} by {} pixels, and the limit is {} million. Scale it down.", width, height, most_pixels / 1e6);
}

Image blank(std::int64_t height, std::int64_t width, int channels) {
  return {height, width, std::vector<std::uint8_t>(height * width * channels)};
}

/// From 1, which is upright, to 8.
int orientation_in(std::string_view exif) {
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(exif.data()), exif.size()), exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  const bool is_valid = entry != nullptr && entry->format == EXIF_FORMAT_SHORT && entry->size >= 2;
  return is_valid ? exif_get_short(entry->data, exif_data_get_byte_order(data.get())) : 1;
}

Image upright(Image stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const bool swaps_axes = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Image image = swaps_axes ? blank(stored.width, stored.height, 3) : blank(stored.height, stored.width, 3);
  for (std::int64_t row = 0; row < stored.height; ++row) {
    for (std::int64_t column = 0; column < stored.width; ++column) {
      const std::int64_t y = from_bottom ? stored.height - 1 - row : row;
      const std::int64_t x = from_right ? stored.width - 1 - column : column;
      std::copy_n(&stored.pixels[3 * (row * stored.width + column)], 3,
                  &image.pixels[3 * (swaps_axes ? x * image.width + y : y * image.width + x)]);
    }
  }
  return image;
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
    check_size(png_get_image_height(png_, info_), png_get_image_width(png_, info_));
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
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(png_, info_, &size, &exif) == 0) return std::move(image_);
    return upright(std::move(image_), orientation_in(std::string(exif_mark).append(exif, exif + size)));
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

  Image decode(const std::string& bytes, std::int64_t least_side) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = give_up;
    errors_.emit_message = [](j_common_ptr info, int /*level*/) {
      if (info->err->msg_code == JWRN_JPEG_EOF) give_up(info);  // libjpeg would paint the rest grey.
    };
    if (setjmp(escape_) != 0) fail("it cannot be decoded as JPEG: {}", +message_);

    jpeg_create_decompress(&info_);
    jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&info_, TRUE);
    check_size(info_.image_height, info_.image_width);
    info_.out_color_space = info_.num_components == 4 ? JCS_CMYK : JCS_RGB;
    const std::int64_t side = std::min(info_.image_height, info_.image_width);
    while (info_.scale_denom < 8 && side / (2 * info_.scale_denom) >= least_side) info_.scale_denom *= 2;
    jpeg_start_decompress(&info_);
    image_ = blank(info_.output_height, info_.output_width, info_.output_components);
    while (info_.output_scanline < info_.output_height) {
      JSAMPROW row = &image_.pixels[info_.output_scanline * image_.width * info_.output_components];
      jpeg_read_scanlines(&info_, &row, 1);
    }
    if (info_.out_color_space == JCS_CMYK) cmyk_to_rgb(image_);
    for (jpeg_saved_marker_ptr marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with(exif_mark)) return upright(std::move(image_), orientation_in(data));
    }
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

Image read_image(const std::filesystem::path& path, std::int64_t least_side) {
  const std::string bytes = detail::read_file(path, largest_image_file);
  try {
    if (bytes.starts_with("\x89PNG")) return PngDecoder().decode(bytes);
    if (bytes.starts_with("\xff\xd8")) return JpegDecoder().decode(bytes, least_side);
    fail("it is neither a JPEG nor a PNG file. Convert or remove it.");
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace halfstep::data
