#include <atomic>

#include "halfstep/apps/data/images/device_images.h"
#include "halfstep/tests/apps/fixtures.h"

namespace test {
namespace {

using hs::data::open_images;
using Labels = std::vector<std::int64_t>;

Tensor pixels_of(const hs::data::Image& image) {
  return hs::tensor(Values(image.pixels.begin(), image.pixels.end()), {image.height, image.width, 3});
}

}  // namespace

TEST_CASE("the embedded sample is the start of Fashion-MNIST") {
  const hs::data::ImageSplits sample = open_images(hs::data::sample_name);
  REQUIRE(sample.validation.has_value());
  const hs::data::ImageSource& held = sample.validation.value();
  CHECK(sample.train.labels.size() == 6000);
  CHECK(held.labels.size() == 1000);
  CHECK(Labels(sample.train.labels.begin(), sample.train.labels.begin() + 5) == Labels{9, 0, 0, 3, 0});
  CHECK(Labels(held.labels.begin(), held.labels.begin() + 5) == Labels{9, 2, 1, 1, 6});
  CHECK(hs::sum(pixels_of(sample.train.read(0, 224))).item() == 3 * 76247);
}

TEST_CASE("IDX files read alike whether gzipped or not, and by either usual name") {
  const TemporaryFolder folder;
  const auto pack = [kind = GENERATE(0, 1, 2)](const std::string& bytes) {
    return kind == 0 ? bytes : (kind == 1 ? gzipped(bytes) : gzipped(bytes.substr(0, 9)) + gzipped(bytes.substr(9)));
  };
  write_file(folder / "train-images-idx3-ubyte.gz", pack(idx_bytes({2, 1, 2}, "\x01\x02\x03\xff")));
  write_file(folder / "train-labels-idx1-ubyte", pack(idx_bytes({2}, "\x07\x01")));
  write_file(folder / "t10k-images.idx3-ubyte", pack(idx_bytes({1, 1, 1, 3}, "abc")));
  write_file(folder / "T10K-labels.idx1-ubyte", pack(idx_bytes({1}, "\x02")));
  const hs::data::ImageSplits splits = open_images(folder.path());
  CHECK(splits.train.labels == Labels{7, 1});
  check_close(pixels_of(splits.train.read(1, 224)), {3, 3, 3, 255, 255, 255}, 0);
  check_close(pixels_of(splits.validation.value().read(0, 224)), {97, 98, 99}, 0);
  CHECK(open_images(folder / "t10k-images.idx3-ubyte").train.labels == Labels{2});
}

TEST_CASE("an IDX file that is cut short or inconsistent is refused by name") {
  const TemporaryFolder folder;
  const std::string images = idx_bytes({2, 2, 2}, "12345678");
  const auto refuses = [&](const std::string& bytes, const std::string& reason) {
    write_file(folder / "a-images-idx3-ubyte", bytes);
    check_error([&] { open_images(folder.path()); }, {"a-images-idx3-ubyte", reason});
  };
  refuses(images, "labels are missing");
  write_file(folder / "a-labels-idx1-ubyte", idx_bytes({2}, "12"));
  for (const std::string& whole : {images, gzipped(images)}) {
    for (std::size_t size = 0; size < whole.size(); ++size) {
      refuses(whole.substr(0, size), size < 4 ? ": it" : "cut short");
    }
  }
  std::string damaged = gzipped(images);
  damaged[damaged.size() - 6] ^= 1;
  refuses(damaged, "damaged");
  refuses(images + "9", "more than the 8 bytes");
  refuses(idx_bytes({3, 1, 1}, "123"), "has 3 images");
  refuses(idx_bytes({2, 4}, "12345678"), "(count, height, width)");
  refuses(idx_bytes({0, 2, 2}, ""), "empty");
  refuses(idx_bytes({4'000'000'000, 4'000'000'000, 4'000'000'000}, "1"), "cut short");
  refuses("<!DOCTYPE html>", "not an IDX file");
}

TEST_CASE("F1: class folders are read in sorted order, without hidden files") {
  const TemporaryFolder folder;
  const std::string above = GENERATE("", "Train/");
  const hs::data::Image image = tinted(9, 16, 200, 100, 20);
  write_file(folder / (above + "train/1.PNG"), png_bytes(image));
  write_file(folder / (above + "bus/deeper/2.jpeg"), jpeg_bytes(image));
  write_file(folder / (above + "bus/really-a-png.jpg"), png_bytes(image));
  for (const char* junk :
       {"bus/._1.jpg", "bus/Thumbs.db", ".ipynb_checkpoints/x.png", "__MACOSX/bus/1.jpg", "notes.txt"}) {
    write_file(folder / (above + junk), "junk");
  }
  if (!above.empty()) write_file(folder / "val/bus/3.png", png_bytes(image));
  const hs::data::ImageSplits splits = open_images(folder.path());
  CHECK(splits.validation.has_value() == !above.empty());
  CHECK(splits.train.classes == std::vector<std::string>{"bus", "train"});
  CHECK(splits.train.labels == Labels{0, 0, 1});
  check_close(pixels_of(splits.train.read(0, 224)), pixels_of(image), 10);
  check_close(pixels_of(splits.train.read(1, 224)), pixels_of(image), 0);
  CHECK(hs::data::natural_side(splits.train) == 9);
}

TEST_CASE("a PNG file gives its stored values, whatever its gamma and depth") {
  const TemporaryFolder folder;
  const hs::data::Image image = tinted(3, 5, 200, 100, 20);
  write_file(folder / "x.png", png_bytes(image, true));
  check_close(pixels_of(hs::data::read_image(folder / "x.png")), pixels_of(image), 0);
}

TEST_CASE("an image that cannot be read is named") {
  const TemporaryFolder folder;
  const hs::data::Image image = tinted(40, 40, 0, 0, 0);
  const auto refuses = [&](const std::string& bytes, const std::string& reason) {
    write_file(folder / "a/x.png", bytes);
    check_error([&] { hs::data::ImageSet(open_images(folder.path()).train, {8}); }, {"a/x.png", reason});
  };
  refuses("", "no JPEG, PNG");
  refuses(png_bytes(image).substr(0, 200), "damaged PNG");
  refuses(jpeg_bytes(image).substr(0, jpeg_bytes(image).size() - 9), "Premature end");
  check_error([&] { open_images(folder / "a"); }, {"no folder of images for each class"});
  check_error([&] { open_images(folder / "nowhere"); }, {"nowhere", "no such"});
}

TEST_CASE("an image that claims too many pixels is refused before any is decoded") {
  const TemporaryFolder folder;
  std::string bytes = jpeg_bytes(tinted(8, 8, 0, 0, 0));
  bytes.replace(bytes.find("\xff\xc0") + 5, 4, "\xf0\xf0\xf0\xf0");
  write_file(folder / "x.jpg", bytes);
  check_error([&] { hs::data::read_image(folder / "x.jpg", 224); }, {"x.jpg", "61680 by 61680", "300 million"});
}

TEST_CASE("EXIF's eight orientations each turn a photo upright") {
  const TemporaryFolder folder;
  hs::data::Image stored{16, 32};
  for (int i = 0; i < 16 * 32; ++i) stored.pixels.insert(stored.pixels.end(), 3, i / 32 / 8 * 120 + i % 32 / 16 * 60);
  // Which of the stored corners, numbered in reading order, are then at the top left and the top right.
  const std::vector<Values> corners = {{0, 1}, {1, 0}, {3, 2}, {2, 3}, {0, 2}, {2, 0}, {3, 1}, {1, 3}};
  for (int orientation = 1; orientation <= 8; ++orientation) {
    write_file(folder / "x.jpg", with_orientation(jpeg_bytes(stored), orientation));
    const hs::data::Image image = hs::data::read_image(folder / "x.jpg");
    CHECK(image.width == (orientation < 5 ? 32 : 16));
    check_close(hs::tensor({image.pixels[0] / 60.0, image.pixels[3 * image.width - 1] / 60.0}, {2}),
                corners[orientation - 1], 0.05);
  }
  CHECK(hs::data::read_image(folder / "x.jpg", 4).width == 4);
}

TEST_CASE("CIFAR-10 and CIFAR-100 are read in their binary form") {
  const TemporaryFolder folder;
  const std::string planes = std::string(1024, 10) + std::string(1023, 20) + '\x15' + std::string(1024, 30);
  write_file(folder / "ten/cifar-10-batches-bin/data_batch_1.bin", '\x02' + planes);
  write_file(folder / "ten/cifar-10-batches-bin/data_batch_2.bin", '\x01' + planes + '\x00' + planes);
  write_file(folder / "ten/cifar-10-batches-bin/test_batch.bin", '\x01' + planes);
  write_file(folder / "ten/cifar-10-batches-bin/batches.meta.txt", "airplane\nautomobile\nbird\n\n");
  const hs::data::ImageSplits ten = open_images(folder / "ten");
  CHECK(ten.train.labels == Labels{2, 1, 0});
  CHECK(ten.train.classes.size() == 3);
  CHECK(ten.validation.value().labels == Labels{1});
  check_close(hs::slice(hs::flatten(pixels_of(ten.train.read(2, 32))), 0, -6), {10, 20, 30, 10, 21, 30}, 0);
  write_file(folder / "hundred/train.bin", "\x03\x63" + planes);
  CHECK(open_images(folder / "hundred").train.labels == Labels{99});
  write_file(folder / "hundred/train.bin", planes);
  check_error([&] { open_images(folder / "hundred"); }, {"train.bin", "CIFAR-100", "3074"});
}

TEST_CASE("resizing averages away fine detail, and keeps the middle of a panorama") {
  hs::data::Image stripes{32, 160};
  for (int i = 0; i < 32 * 160; ++i) {
    const int x = i % 160;
    stripes.pixels.insert(stripes.pixels.end(), 3, x < 32 || x >= 128 ? 0 : (x % 2 == 0 ? 100 : 200));
  }
  const hs::data::Filter filter = GENERATE(hs::data::Filter::bilinear, hs::data::Filter::bicubic);
  check_close(pixels_of(hs::data::resize(stripes, 4, filter)), Values(4 * 8 * 3, 150), 0);
}

TEST_CASE("batches are normalised, augmentation only crops and mirrors, and streaming changes nothing") {
  const hs::data::Image image{2, 2, {0, 0, 0, 85, 85, 85, 170, 170, 170, 255, 255, 255}};
  std::atomic<int> reads = 0;
  const hs::data::ImageSource source{.name = "", .labels = Labels(400), .read = [&](std::int64_t, std::int64_t) {
                                       ++reads;
                                       return hs::data::Image(image);
                                     }};
  const hs::data::ImageSet set(source, {2});
  const Labels& all = set.readable();
  const Tensor standard = set.batch(all, set.measure(all));
  check_close(hs::mean(standard), {0});
  check_close(hs::var(standard, {}, {.correction = 0}), {1});

  const hs::data::Normalisation thirds{{0, 0, 0}, {1.0 / 3, 1.0 / 3, 1.0 / 3}};
  const auto augmented = [&](const hs::data::Augmentation& how) { return set.batch(all, thirds, how); };
  check_close(hs::mean(augmented({.flip = true}), {0, 1}), {0.5, 0.5, 2.5, 2.5}, 0.1);
  check_close(hs::mean(augmented({.shift = 1}), {0, 1}), {1, 4.0 / 3, 5.0 / 3, 2}, 0.2);
  CHECK(relative_error({augmented({.shift = 1, .epoch = 1})}, {augmented({.shift = 1})}) > 0.1);
  CHECK(reads == 400);

  const hs::data::ImageSet streamed(source, {2}, {.cache_bytes = 100 * 12});
  check_close(streamed.batch(all, thirds, hs::data::Augmentation{.shift = 1}), augmented({.shift = 1}), 0);
  CHECK(reads == 400 + 400 + 300);
}

TEST_CASE("a set on the device gives the host's batches", "[device]") {
  FOR_EACH_DEVICE();
  const std::vector<hs::data::Image> images = {tinted(6, 9, 200, 20, 0), tinted(11, 6, 0, 99, 40)};
  const hs::data::ImageSet set(
      {.name = "", .labels = {0, 1}, .read = [&](std::int64_t i, std::int64_t) { return images[i]; }}, {5, 0.8});
  REQUIRE(hs::data::DeviceImages::fits(set, device));
  const hs::data::DeviceImages held(set, {}, device);
  const Labels indices = {1, 0, 1};
  for (std::uint64_t epoch = 0; epoch < 4; ++epoch) {
    const hs::data::Augmentation how{2, true, 0, epoch};
    check_close(held.batch(hs::to(held.places(indices, how), device)), set.batch(indices, {}, how));
  }
}

}  // namespace test
