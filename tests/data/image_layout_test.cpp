// Folders and tables of images as people have them.
#include <leptonica/allheaders.h>
#include <png.h>

#include "halfstep/apps/data/images/image_set.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

using Names = std::vector<std::string>;

/// Each name that ends in a slash gets 0.png and 1.png, and any other is an image itself.
struct Layout {
  explicit Layout(const Names& names) {
    for (const std::string& name : names) {
      for (const char* end : name.ends_with('/') ? std::vector{"0.png", "1.png"} : std::vector{""}) {
        write_file(folder / (name + end), png_bytes(tinted(4, 4, name.starts_with("test") ? 200 : 0, 0, 0)));
      }
    }
  }
  hs::data::ImageSplits open(const hs::data::ImageOptions& options = {}) const {
    return hs::data::open_images(folder.path(), options);
  }
  std::string notes() const {
    std::string all;
    for (const std::string& note : open().notes) all += note + '\n';
    return all;
  }

  TemporaryFolder folder;
};

std::string png_of(png_uint_32 format, const void* values) {
  png_image png{};
  png.version = PNG_IMAGE_VERSION;
  png.height = 1;
  png.width = 2;
  png.format = format;
  std::string bytes(1000, '\0');
  png_alloc_size_t size = bytes.size();
  REQUIRE(png_image_write_to_memory(&png, bytes.data(), &size, 0, values, 0, nullptr) != 0);
  return bytes.substr(0, size);
}

std::vector<std::uint8_t> pixels_in(const std::string& bytes) {
  const TemporaryFolder folder;
  write_file(folder / "image", bytes);
  return hs::data::read_image(folder / "image").pixels;
}

}  // namespace

TEST_CASE("D1: splits are found under the names that people give them") {
  const auto [train, held] = GENERATE(table<std::string, std::string>({{"training_set/", "test_set/"},
                                                                       {"seg_train/seg_train/", "seg_test/seg_test/"},
                                                                       {"all/TrainData/", "all/val2017/"}}));
  const Layout layout({train + "cat/", train + "dog/", held + "cat/", held + "dog/"});
  const hs::data::ImageSplits splits = layout.open();
  CHECK(splits.train.classes == Names{"cat", "dog"});
  CHECK(splits.train.labels.size() == 4);
  CHECK(splits.validation.value().classes == Names{"cat", "dog"});

  const Layout unlabelled({"train/cat/", "train/dog/", "test/"});
  CHECK_FALSE(unlabelled.open().validation);
  check_contains(unlabelled.notes(), {"test: not used: 2 images with no class folders"});
  CHECK(Layout({"bus/", "freight train/", "test tube/", "train/"}).open().train.classes.size() == 4);
}

TEST_CASE("D1: a layout in doubt is refused with what was seen, and a flag settles it") {
  const Layout layout(GENERATE(Names{"train/", "test/"}, Names{"bus/", "car/", "train/steam/", "train/diesel/"},
                               Names{"essai/a/", "essai/b/", "cours/a/", "cours/b/"}, Names{"cat/", "dog/", "test/"},
                               Names{"cat/train/", "cat/test/", "dog/train/", "dog/test/"}));
  check_error([&] { layout.open(); }, {"--class-folders", "It holds:", "images"});
  CHECK(layout.open({.class_folders = true}).train.classes.size() >= 2);
}

TEST_CASE("D1: a table labels the images beside it") {
  const Layout layout({"train/", "train/2.png", "test/"});
  const auto [name, text] = GENERATE(table<std::string, std::string>({
      {"train.csv", "id,label\n0,dog\n1,cat\n"},
      {"labels.tsv", "0.png\tdog\n1.png\tcat\n"},
      {"trainLabels.csv",
       "\xef\xbb\xbfMy labels\r\n\r\nBreed;File\r\ndog;train\\0.png\r\ncat;train\\1.png\r\n;2.png\r\n"},
      {"train.csv", ",image,width,Label\n0,0,4,dog\n1,1,4,cat\n"},
      {"metadata.jsonl",
       "{\"file_name\": \"0.png\", \"label\": \"dog\"}\n{\"file_name\": \"1.png\", \"label\": \"cat\"}\n"},
  }));
  INFO(text);
  write_file(layout.folder / name, text);
  write_file(layout.folder / "test.csv", "id\n0\n1\n");
  write_file(layout.folder / "sample_submission.csv", "id,label\n0,cat\n1,cat\n");
  for (const hs::data::ImageSplits& splits : {layout.open(), hs::data::open_images(layout.folder / name)}) {
    CHECK(splits.train.classes == Names{"cat", "dog"});
    CHECK(splits.train.labels == std::vector<std::int64_t>{1, 0});
    CHECK(splits.train.read(0, 4).pixels[0] < 100);
    CHECK_FALSE(splits.validation);
  }
  check_contains(layout.notes(), {"no row names are passed over: 3"});
}

TEST_CASE("a table of labels that is in doubt is refused") {
  const Layout layout({"part1/a.png", "part1/b.png", "part2/c.png", "part2/a.png"});
  const auto refuses = [&](const std::string& text, const Names& parts) {
    write_file(layout.folder / "labels.csv", text);
    check_error([&] { hs::data::open_images(layout.folder / "labels.csv"); }, parts);
  };
  refuses("id,kind,age\nb,x,1\nc,y,2\n", {"--label-column", "(id, kind, age)", "b, x, 1"});
  refuses("id,label\na,x\nc,y\n", {"labels.csv:2", "part1/a.png", "part2/a.png", "--images"});
  refuses("id,label\nb,x\nb,y\n", {"labels.csv:3", "'x' and 'y'"});
  refuses("id,label\nb,dog\nc,Dog.\n", {"'Dog.' and 'dog'"});
  refuses("id,label\nq,x\nr,y\n", {"no column names the images", "--images"});
  write_file(layout.folder / "labels.csv", "id,label\npart1/a,x\nb,y\nc,x\n");
  check_error([&] { layout.open(); }, {"labels.csv gives other labels", "--class-folders"});
  write_file(layout.folder / "labels.csv", "id,label\npart1/a,x\nb,x\nc,y\n");
  CHECK(layout.open().train.classes == Names{"part1", "part2"});
}

TEST_CASE("D5: what is transparent lies on white, and 16 bits that hold 8 keep them") {
  using Bytes = std::vector<std::uint8_t>;
  CHECK(pixels_in(png_of(PNG_FORMAT_RGBA, Bytes{0, 0, 0, 0, 0, 0, 0, 204}.data())) == Bytes{255, 255, 255, 51, 51, 51});
  CHECK(pixels_in(png_of(PNG_FORMAT_GA, Bytes{0, 0, 0, 255}.data())) == Bytes{255, 255, 255, 0, 0, 0});
  CHECK(pixels_in(png_of(PNG_FORMAT_GA, Bytes{255, 0, 255, 255}.data())) == Bytes{0, 0, 0, 255, 255, 255});
  CHECK(pixels_in(png_of(PNG_FORMAT_LINEAR_Y, std::vector<std::uint16_t>{7, 255}.data())) ==
        Bytes{7, 7, 7, 255, 255, 255});
  CHECK(pixels_in(png_of(PNG_FORMAT_LINEAR_Y, std::vector<std::uint16_t>{7, 512}.data())) == Bytes{0, 0, 0, 2, 2, 2});
  CHECK(pixels_in(transparent_gif()) == Bytes{255, 255, 255, 0, 0, 0});
}

TEST_CASE("D6, D13: images are known by their contents, and the rest is counted") {
  const hs::data::Image image = tinted(5, 7, 200, 100, 20);
  const Layout layout({"a/no-extension", "a/odd.jpg_large"});
  for (const int format : {IFF_BMP, IFF_TIFF, IFF_WEBP}) {
    write_file(layout.folder / ("b/" + std::to_string(format)), leptonica_bytes(image, format));
  }
  write_file(layout.folder / "b/notes.txt", "BMW and other makes");
  fs::create_directory_symlink("..", layout.folder / "a/up");
  fs::create_symlink("self", layout.folder / "a/self");
  const hs::data::ImageSource source = layout.open().train;
  REQUIRE(source.labels == std::vector<std::int64_t>{0, 0, 1, 1, 1});
  for (const int i : {2, 3, 4}) {
    const std::vector<std::uint8_t> read = source.read(i, 5).pixels;
    check_close(hs::tensor(Values(read.begin(), read.end()), {105}), Values(image.pixels.begin(), image.pixels.end()),
                0.5);
  }
  check_contains(layout.notes(), {"no images are passed over: 3", "notes.txt"});
}

TEST_CASE("D13: a gzipped IDX file that would unpack without end is refused at once") {
  const TemporaryFolder folder;
  write_file(folder / "images-idx3-ubyte.gz", gzipped(idx_bytes({2, 50'000, 50'000}, std::string(1 << 20, '\0'))));
  write_file(folder / "labels-idx1-ubyte", idx_bytes({2}, "12"));
  check_error([&] { hs::data::open_images(folder.path()); }, {"too large to unpack"});
}

TEST_CASE("D2, D7: folders are classes by their numbers, or by their names in any encoding", "[program]") {
  const Workplace place;
  hs::StateDict weights = hs::nn::ResNet18({.classes = 12, .small_stem = true}).state_dict();
  weights["fc.bias"] = 100 * hs::cast(hs::arange(12) == 2, hs::float32);
  hs::save(place.folder / "bare.safetensors", weights);
  for (int i = 0; i < 12; ++i) {
    for (int n = 0; n < (i == 2 ? 9 : 1); ++n) {
      write_file(place.folder / "numbers" / std::to_string(i) / std::to_string(n), png_bytes(tinted(8, 8, i, 0, 0)));
    }
  }
  const Finished numbered = place.run("resnet18 eval --weights bare.safetensors --data numbers --json");
  check_close(numbered.json()["accuracy"].get<double>(), 9.0 / 20);
  check_contains(numbered.errors, {"no better than chance", "always answering '2'"});
  const Json tuned = place
                         .run(
                             "resnet18 train --weights bare.safetensors --data numbers --valid numbers --steps 1 "
                             "--precision fp32 --out n --json")
                         .json();
  check_close(tuned["accuracy"].get<double>(), 9.0 / 20);

  fs::rename(place.folder / "photos/red", place.folder / "photos/caf\xe9");
  const Json trained = place.run("resnet18 train --data photos --valid photos --steps 1 --out run --json").json();
  CHECK(trained["data"]["splits"]["training"]["classes"]["café"] == 6);
  CHECK(place.run("resnet18 eval --weights run --data photos --json").json()["loss"] == trained["loss"]);
  fs::rename(place.folder / "photos/caf\xe9", place.folder / "photos/cafe\u0301");
  CHECK(place.run("resnet18 eval --weights run --data photos --json").json()["loss"] == trained["loss"]);
}

TEST_CASE("D3, D4, D5: each class is held out, what was read is told, and eval finds the same images", "[program]") {
  const Workplace place;
  for (int i = 0; i < 40; ++i) {
    const std::string name = i < 37 ? "ok/" : (i < 39 ? "defect/" : "<rare>/");
    write_file(place.folder / "parts" / (name + std::to_string(i)), png_bytes(tinted(8, 8, 5 * i, 0, 0)));
  }
  const Finished training =
      place.run("resnet18 train --data parts --init-scale 64 --precision fp16 --steps 1 --seed 3 --out run --json");
  const Json splits = training.json()["data"]["splits"];
  CHECK(splits["training"]["classes"] == Json{{"ok", 33}, {"defect", 1}, {"<rare>", 1}});
  CHECK(splits["validation"]["classes"] == Json{{"ok", 4}, {"defect", 1}});
  check_contains(training.errors,
                 {"Data: parts", "defect 1, ok 33", "no validation images, so the score says nothing of them: <rare>"});
  check_contains(read_file(place.folder / "run/report.html"), {"&#60;rare&#62; 1, defect 1, ok 33"});

  for (const std::string weights : {"run", "run/best", "run/model.safetensors"}) {
    CHECK(place.run("resnet18 eval --precision fp16 --json --weights " + weights).json()["loss"] ==
          training.json()["loss"]);
  }
  place.check_refused("resnet18 eval --weights run --data ''", 2, {"--data", "empty"});
  fs::copy(place.folder / "run/best", place.folder / "copy");
  place.check_refused("resnet18 eval --weights copy", 2, {"Give --data"});
  for (int i = 0; i < 9; ++i) fs::remove(place.folder / "parts/ok" / std::to_string(i));
  place.check_refused("resnet18 eval --weights run", 2, {"parts has changed", "Give --data"});

  for (const char* name : {"a/1", "a/2", "b/1", "b/2"}) {
    write_file(place.folder / "blank" / name, png_bytes({2, 2, std::vector<std::uint8_t>(12)}));
  }
  place.check_refused("resnet18 train --data blank", 1, {"4 images are blank"});
}

}  // namespace test
