#include "halfstep/apps/data/images/formats/idx.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <memory>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

/// Reads a file's bytes in order, through zlib if they are gzipped. Memory grows only with what is really there,
/// however much a header claims.
class Reader {
 public:
  explicit Reader(const IdxFile& file) : name_(file.name), rest_(file.bytes), gzipped_(rest_.starts_with("\x1f\x8b")) {
    require(inflateInit2(&stream_, MAX_WBITS + 16) == Z_OK, "{}: zlib is out of memory", name_);
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { inflateEnd(&stream_); }

  /// Fewer than `count` bytes only at the end.
  std::string read(std::size_t count) {
    std::string bytes;
    while (bytes.size() < count && !at_end_) {
      const std::size_t had = bytes.size();
      bytes.resize(had + std::min(count - had, piece));
      bytes.resize(had + (gzipped_ ? inflate_into(&bytes[had], bytes.size() - had)
                                   : copy_into(&bytes[had], bytes.size() - had)));
    }
    return bytes;
  }

 private:
  static constexpr std::size_t piece = 1 << 20;

  std::size_t copy_into(char* out, std::size_t room) {
    const std::size_t count = rest_.copy(out, room);
    rest_.remove_prefix(count);
    at_end_ = rest_.empty();
    return count;
  }

  std::size_t inflate_into(char* out, std::size_t room) {
    const std::size_t offered = std::min(rest_.size(), piece);
    stream_.next_in = reinterpret_cast<const Bytef*>(rest_.data());
    stream_.avail_in = offered;
    stream_.next_out = reinterpret_cast<Bytef*>(out);
    stream_.avail_out = room;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    require(status == Z_OK || status == Z_STREAM_END, "{}: its gzip data is {}. Copy or download it again.", name_,
            status == Z_BUF_ERROR ? "cut short" : "damaged");
    rest_.remove_prefix(offered - stream_.avail_in);
    if (status == Z_STREAM_END) {  // A gzip file may be several, end to end.
      at_end_ = !rest_.starts_with("\x1f\x8b");
      inflateReset(&stream_);
    }
    return room - stream_.avail_out;
  }

  std::string name_;
  std::string_view rest_;
  bool gzipped_;
  bool at_end_ = false;
  z_stream stream_{};
};

struct Array {
  Shape shape;
  std::string values;
};

Array read_array(const IdxFile& file) {
  Reader reader(file);
  const std::string magic = reader.read(4);
  require(magic.size() == 4 && magic[0] == 0 && magic[1] == 0 && magic[3] >= 1 && magic[3] <= 4,
          "{}: it is not an IDX file, which starts with the bytes 0, 0, a type and a rank of 1 to 4", file.name);
  require(magic[2] == 8, "{}: it holds IDX type {:#04x}. Save it as unsigned bytes, type 0x08.", file.name,
          static_cast<std::uint8_t>(magic[2]));
  Array array;
  double count = 1;
  while (std::ssize(array.shape) < magic[3]) {
    const std::string field = reader.read(4);
    require(field.size() == 4, "{}: it is cut short inside its header. Copy or download it again.", file.name);
    std::int64_t size = 0;
    for (const char byte : field) size = size << 8 | static_cast<std::uint8_t>(byte);
    array.shape.push_back(size);
    count *= static_cast<double>(size);
  }
  require(count > 0, "{}: it is empty, with shape {}", file.name, array.shape);
  const double most =
      static_cast<double>(std::max(std::min<std::size_t>(largest_in_memory(), 1 << 30), file.bytes.size()));
  require(count <= most,
          "{}: its shape {} takes {} bytes, so it is cut short, or too large to unpack in memory. If it is right, "
          "gunzip it first.",
          file.name, array.shape, count);
  array.values = reader.read(static_cast<std::size_t>(count));
  require(static_cast<double>(array.values.size()) == count,
          "{}: it is cut short: shape {} takes {} bytes, and it holds {}. Copy or download it again.", file.name,
          array.shape, count, array.values.size());
  require(reader.read(1).empty(), "{}: it holds more than the {} bytes of its shape {}. Is its header right?",
          file.name, count, array.shape);
  return array;
}

}  // namespace

ImageSource parse_idx(const IdxFile& images, const IdxFile& labels) {
  const auto pixels = std::make_shared<const Array>(read_array(images));
  const Shape& shape = pixels->shape;
  require(shape.size() == 3 || (shape.size() == 4 && (shape[3] == 1 || shape[3] == 3)),
          "{}: images must have shape (count, height, width) or (count, height, width, 3), got {}", images.name, shape);
  const Array numbers = read_array(labels);
  require(numbers.shape == Shape{shape[0]}, "{}: it has shape {}, but {} has {} images. Are they from the same set?",
          labels.name, numbers.shape, images.name, shape[0]);

  ImageSource source{.name = images.name, .numbered = true, .has_glyphs = true};
  for (const char label : numbers.values) source.labels.push_back(static_cast<std::uint8_t>(label));
  source.read = [pixels](std::int64_t index, std::int64_t /*least_side*/) {
    const std::int64_t size = pixels->shape.numel() / pixels->shape[0];
    Image image{pixels->shape[1], pixels->shape[2]};
    const std::int64_t repeats = 3 * image.height * image.width / size;
    image.pixels.resize(size * repeats);
    for (std::int64_t i = 0; i < size * repeats; ++i) image.pixels[i] = pixels->values[index * size + i / repeats];
    return image;
  };
  return source;
}

}  // namespace halfstep::data
