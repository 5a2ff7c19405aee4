// The rarer formats. Leptonica reads GIF too, but not its transparency.
#include <gif_lib.h>
#include <leptonica/allheaders.h>

#include <algorithm>
#include <memory>
#include <string_view>

#include "halfstep/apps/data/images/formats/decode.h"
#include "halfstep/core/check.h"

namespace halfstep::data {

Image decode_gif(const std::string& bytes) {
  std::string_view rest = bytes;
  const auto read = [](GifFileType* file, GifByteType* out, int count) {
    auto& left = *static_cast<std::string_view*>(file->UserData);
    const std::size_t copied = left.copy(reinterpret_cast<char*>(out), count);
    left.remove_prefix(copied);
    return static_cast<int>(copied);
  };
  const auto close = [](GifFileType* file) { DGifCloseFile(file, nullptr); };
  const std::unique_ptr<GifFileType, decltype(close)> file(DGifOpen(&rest, read, nullptr));
  require(file != nullptr, "it is a damaged GIF file");
  check_size(file->SHeight, file->SWidth);
  // DGifSlurp would decode every frame, and it leaks a damaged one's palette.
  const auto check = [](int status) { require(status == GIF_OK, "it is a damaged GIF file"); };
  GraphicsControlBlock control{};
  control.TransparentColor = NO_TRANSPARENT_COLOR;
  GifRecordType record = UNDEFINED_RECORD_TYPE;
  for (check(DGifGetRecordType(file.get(), &record)); record == EXTENSION_RECORD_TYPE;
       check(DGifGetRecordType(file.get(), &record))) {
    int code = 0;
    GifByteType* block = nullptr;
    check(DGifGetExtension(file.get(), &code, &block));
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(block[0], block + 1, &control);
    while (block != nullptr) check(DGifGetExtensionNext(file.get(), &block));
  }
  check(record == IMAGE_DESC_RECORD_TYPE ? DGifGetImageDesc(file.get()) : GIF_ERROR);
  const GifImageDesc& place = file->Image;
  const ColorMapObject* palette = place.ColorMap != nullptr ? place.ColorMap : file->SColorMap;
  require(palette != nullptr && place.Width > 0 && place.Left + place.Width <= file->SWidth &&
              place.Top + place.Height <= file->SHeight,
          "it is a damaged GIF file");

  Image image = blank(file->SHeight, file->SWidth, 4);
  std::vector<GifPixelType> line(place.Width);
  using Passes = std::vector<std::pair<int, int>>;  // The first row of each, and its step.
  for (const auto& [first, step] : place.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (std::int64_t row = first; row < place.Height; row += step) {
      check(DGifGetLine(file.get(), line.data(), place.Width));
      for (std::int64_t column = 0; column < place.Width; ++column) {
        const int index = line[column];
        if (index == control.TransparentColor || index >= palette->ColorCount) continue;
        const auto [red, green, blue] = palette->Colors[index];
        const std::int64_t at = (place.Top + row) * image.width + place.Left + column;
        std::ranges::copy(std::initializer_list<std::uint8_t>{red, green, blue, 255}, &image.pixels[4 * at]);
      }
    }
  }
  return over_background(std::move(image));
}

Image decode_webp_tiff_or_bmp(const std::string& bytes) {
  [[maybe_unused]] static const bool is_quiet = (leptSetStderrHandler([](const char* /*message*/) {}), true);
  const auto destroy = [](PIX* pix) { pixDestroy(&pix); };
  using Pix = std::unique_ptr<PIX, decltype(destroy)>;
  const auto* data = reinterpret_cast<const l_uint8*>(bytes.data());
  l_int32 width = 0;
  l_int32 height = 0;
  l_int32 format = 0;
  l_int32 channels = 0;
  pixReadHeaderMem(data, bytes.size(), &format, &width, &height, nullptr, &channels, nullptr);
  check_size(height, width);
  Pix pix(pixReadMem(data, bytes.size()));
  if (pix && pixGetDepth(pix.get()) == 16) pix.reset(pixConvert16To8(pix.get(), L_AUTO_BYTE));
  if (pix) pix.reset(pixConvertTo32(pix.get()));
  require(
      pix != nullptr,
      "it is damaged, or a kind of WebP, TIFF or BMP that cannot be read, such as an animation. Convert it to PNG.");

  Image image = blank(pixGetHeight(pix.get()), pixGetWidth(pix.get()), 4);
  const l_uint32* words = pixGetData(pix.get());
  const l_uint32 opaque = pixGetSpp(pix.get()) == 4 ? 0 : 255;
  for (std::size_t i = 0; i < image.pixels.size(); ++i) image.pixels[i] = (words[i / 4] | opaque) >> (24 - i % 4 * 8);
  // libtiff gives colours that are already multiplied by their alpha.
  for (std::size_t i = 0; L_FORMAT_IS_TIFF(format) && channels == 4 && i < image.pixels.size(); ++i) {
    const int alpha = image.pixels[i | 3];
    if (i % 4 != 3 && alpha > 0) image.pixels[i] = std::min(image.pixels[i] * 255 / alpha, 255);
  }
  return over_background(std::move(image));
}

}  // namespace halfstep::data
