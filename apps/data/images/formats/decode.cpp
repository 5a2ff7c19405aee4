#include "halfstep/apps/data/images/formats/decode.h"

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

#include "halfstep/apps/data/folders.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {
namespace {

constexpr double most_pixels = 3e8;
constexpr std::uintmax_t largest_image_file = 512 << 20;
constexpr std::string_view exif_mark("Exif\0\0", 6);

enum class Format : std::uint8_t { unknown, png, jpeg, gif, other };

Format format_of(std::string_view bytes) {
  using namespace std::string_view_literals;
  if (bytes.size() < 12) return Format::unknown;
  if (bytes.starts_with("\x89PNG")) return Format::png;
  if (bytes.starts_with("\xff\xd8")) return Format::jpeg;
  if (bytes.starts_with("GIF87a") || bytes.starts_with("GIF89a")) return Format::gif;
  const bool is_webp = bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP";
  const bool is_tiff = bytes.starts_with("II*\0"sv) || bytes.starts_with("MM\0*"sv);
  const bool is_bmp = bytes.starts_with("BM") && bytes.substr(6, 4) == "\0\0\0\0"sv;
  return is_webp || is_tiff || is_bmp ? Format::other : Format::unknown;
}

/// Keeps the upper byte of each big-endian value or, if none has one, the lower.
void narrow_to_8_bits(std::vector<std::uint8_t>& bytes, std::size_t channels) {
  const std::size_t count = bytes.size() / 2;
  const auto is_alpha = [&](std::size_t i) { return i % channels == 3; };
  bool has_upper = false;
  for (std::size_t i = 0; i < count && !has_upper; ++i) has_upper = !is_alpha(i) && bytes[2 * i] != 0;
  for (std::size_t i = 0; i < count; ++i) bytes[i] = bytes[2 * i + (has_upper || is_alpha(i) ? 0 : 1)];
  bytes.resize(count);
}

/// From 1, which is upright, to 8.
int orientation_in(std::string_view exif) {
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(exif.data()), exif.size()), exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  const bool is_valid = entry != nullptr && entry->format == EXIF_FORMAT_SHORT && entry->size >= 2;
  return is_valid ? exif_get_short(entry->data, exif_data_get_byte_order(data.get())) : 1;
}

/// Its chunks each have a name, a size, and an even number of bytes.
int orientation_of_webp(std::string_view bytes) {
  for (std::size_t at = 12; bytes.starts_with("RIFF") && at + 8 <= bytes.size();) {
    std::uint32_t size = 0;
    bytes.copy(reinterpret_cast<char*>(&size), 4, at + 4);
    const std::string_view chunk = bytes.substr(at + 8, size);
    if (bytes.substr(at, 4) == "EXIF") {
      return orientation_in(std::string(chunk.starts_with(exif_mark) ? "" : exif_mark).append(chunk));
    }
    at += 8 + chunk.size() + size % 2;
  }
  return 1;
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
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const int channels = png_get_channels(png_, info_);
    const int pixel_bytes = channels * png_get_bit_depth(png_, info_) / 8;
    image_ = blank(png_get_image_height(png_, info_), png_get_image_width(png_, info_), pixel_bytes);
    for (std::int64_t row = 0; row < passes * image_.height; ++row) {
      png_read_row(png_, &image_.pixels[row % image_.height * image_.width * pixel_bytes], nullptr);
    }
    if (pixel_bytes > channels) narrow_to_8_bits(image_.pixels, channels);
    if (channels == 4) image_ = over_background(std::move(image_));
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

void check_size(std::int64_t height, std::int64_t width) {
  require(static_cast<double>(height) * static_cast<double>(width) <= most_pixels,
          "it has {} by {} pixels, and the limit is {} million. Scale it down.", width, height, most_pixels / 1e6);
}

Image blank(std::int64_t height, std::int64_t width, int channels) {
  require(height > 0 && width > 0, "it has no pixels");
  return {height, width, std::vector<std::uint8_t>(height * width * channels)};
}

// A white drawing would vanish on white, and so lies on black. Some writers leave the alpha at 0 and mean nothing by
// it.
Image over_background(Image rgba) {
  std::vector<std::uint8_t>& pixels = rgba.pixels;
  bool shows_any = false;
  bool is_white = true;
  for (std::size_t i = 0; i < pixels.size(); i += 4) {
    shows_any = shows_any || pixels[i + 3] > 0;
    is_white = is_white && (pixels[i + 3] < 128 || std::min({pixels[i], pixels[i + 1], pixels[i + 2]}) >= 250) &&
               (pixels[i + 3] == 0 || pixels[i] >= 128);
  }
  const int background = is_white ? 0 : 255;
  for (std::size_t i = 0; i < pixels.size() / 4; ++i) {
    const int alpha = shows_any ? pixels[4 * i + 3] : 255;
    for (std::size_t c = 0; c < 3; ++c) {
      pixels[3 * i + c] = (pixels[4 * i + c] * alpha + background * (255 - alpha) + 127) / 255;
    }
  }
  pixels.resize(pixels.size() / 4 * 3);
  return rgba;
}

bool is_image_file(const std::filesystem::path& file) {
  if (has_extension(file, {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".heic", ".heif", ".avif", ".webp", ".bmp", ".gif",
                           ".tif", ".tiff"})) {
    return true;
  }
  std::string start(12, '\0');
  std::error_code error;
  if (std::filesystem::is_regular_file(file, error)) std::ifstream(file).read(start.data(), std::ssize(start));
  return format_of(start) != Format::unknown;
}

Image read_image(const std::filesystem::path& path, std::int64_t least_side) {
  const std::string bytes = detail::read_file(path, largest_image_file);
  try {
    const Format format = format_of(bytes);
    require(format != Format::unknown, "it is no JPEG, PNG, WebP, TIFF, BMP or GIF file. Convert or remove it.");
    if (format == Format::png) return PngDecoder().decode(bytes);
    if (format == Format::jpeg) return JpegDecoder().decode(bytes, least_side);
    if (format == Format::gif) return decode_gif(bytes);
    return upright(decode_webp_tiff_or_bmp(bytes), orientation_of_webp(bytes));
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace halfstep::data
