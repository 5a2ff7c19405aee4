#include "halfstep/apps/data/images/formats/cifar.h"

#include <memory>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

struct CifarKind {
  std::size_t label_bytes;
  std::int64_t classes;
  const char* names_file;
};

constexpr CifarKind cifar_10 = {1, 10, "batches.meta.txt"};
constexpr CifarKind cifar_100 = {2, 100, "fine_label_names.txt"};
constexpr std::int64_t cifar_side = 32;
constexpr std::size_t cifar_plane = cifar_side * cifar_side;

std::vector<std::string> names_in(const fs::path& file) {
  std::vector<std::string> names;
  const std::string text = fs::exists(file) ? read_text(file) : "";
  for (std::string_view rest = text; !rest.empty();) {
    if (const std::string_view name = trimmed(take_line(rest)); !name.empty()) names.emplace_back(name);
  }
  return names;
}

ImageSource read_cifar(const std::vector<fs::path>& files) {
  const std::string first = lower_name(files[0]);
  const CifarKind& kind = first == "train.bin" || first == "test.bin" ? cifar_100 : cifar_10;
  const std::size_t record = kind.label_bytes + 3 * cifar_plane;
  const fs::path names_file = files[0].parent_path() / kind.names_file;
  ImageSource source{.name = files[0].string(), .classes = names_in(names_file), .numbered = true};
  const std::int64_t classes = source.classes.empty() ? kind.classes : std::ssize(source.classes);
  const auto bytes = std::make_shared<std::string>();
  for (const fs::path& file : files) {
    const std::uintmax_t size = fs::file_size(file);
    require(size > 0 && size % record == 0,
            "{}: it has {} bytes, which is no whole number of CIFAR-{}'s records of {}. Copy or download it again.",
            file.string(), size, kind.classes, record);
    const std::size_t begin = bytes->size();
    *bytes += detail::read_file(file);
    for (std::size_t at = begin; at + record <= bytes->size(); at += record) {
      const auto label = static_cast<std::uint8_t>((*bytes)[at + kind.label_bytes - 1]);
      require(label < classes, "{}: record {} has label {}, and there are only {} classes", file.string(),
              1 + (at - begin) / record, label, classes);
      source.labels.push_back(label);
    }
  }
  source.read = [bytes, record](std::int64_t index, std::int64_t /*least_side*/) {
    const char* planes = bytes->data() + (index + 1) * record - 3 * cifar_plane;
    Image image{cifar_side, cifar_side, std::vector<std::uint8_t>(3 * cifar_plane)};
    for (std::size_t i = 0; i < image.pixels.size(); ++i) image.pixels[i] = planes[i % 3 * cifar_plane + i / 3];
    return image;
  };
  return source;
}

}  // namespace

std::optional<ImageSplits> open_cifar(const fs::path& path) {
  if (!fs::is_directory(path)) {
    return has_extension(path, {".bin"}) ? std::optional(ImageSplits{read_cifar({path})}) : std::nullopt;
  }
  std::vector<fs::path> train;
  std::vector<fs::path> test;
  std::vector<fs::path> unpacked;
  for (const fs::path& entry : entries_of(path)) {
    const std::string name = lower_name(entry);
    if (name == "train.bin" || (name.starts_with("data_batch") && name.ends_with(".bin"))) train.push_back(entry);
    if (name == "test.bin" || name == "test_batch.bin") test.push_back(entry);
    if (name == "cifar-10-batches-bin" || name == "cifar-100-binary") unpacked.push_back(entry);
    require(name != "batches.meta" && name != "cifar-10-batches-py" && name != "cifar-100-python",
            "{}: this is CIFAR's Python version, which only Python can read. Use its binary version.", path.string());
  }
  require(unpacked.size() < 2, "{}: it holds both CIFAR-10 and CIFAR-100. Give --data the folder of one.",
          path.string());
  if (train.empty() && test.empty()) return unpacked.empty() ? std::nullopt : open_cifar(unpacked[0]);
  if (train.empty() || test.empty()) return ImageSplits{read_cifar(train.empty() ? test : train)};
  return ImageSplits{read_cifar(train), read_cifar(test)};
}

}  // namespace halfstep::data
