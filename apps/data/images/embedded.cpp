// The assembler copies the sample's files, and ImageNet's class names, into the program, so that it needs nothing
// beside it.
#include "halfstep/apps/data/images/formats/idx.h"
#include "halfstep/apps/data/text/text_file.h"

#define HALFSTEP_EMBED(symbol, file)                                                                     \
  asm(".pushsection .rodata\n" #symbol "_begin: .incbin \"" HALFSTEP_THIRD_PARTY "/" file "\"\n" #symbol \
      "_end:\n.popsection");                                                                             \
  extern "C" [[gnu::visibility("hidden")]] const char symbol##_begin[], symbol##_end[]

HALFSTEP_EMBED(train_images, "fashion-mnist/train-images-idx3-ubyte.gz");
HALFSTEP_EMBED(train_labels, "fashion-mnist/train-labels-idx1-ubyte.gz");
HALFSTEP_EMBED(test_images, "fashion-mnist/t10k-images-idx3-ubyte.gz");
HALFSTEP_EMBED(test_labels, "fashion-mnist/t10k-labels-idx1-ubyte.gz");
HALFSTEP_EMBED(imagenet, "imagenet/classes.txt");

namespace halfstep::data {
namespace {

ImageSource split(std::string_view images, std::string_view labels) {
  ImageSource source = parse_idx({"the Fashion-MNIST sample", images}, {"the sample's labels", labels});
  source.classes = {"T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
                    "Sandal",      "Shirt",   "Sneaker",  "Bag",   "Ankle boot"};
  return source;
}

}  // namespace

ImageSplits embedded_sample() {
  return {split({train_images_begin, train_images_end}, {train_labels_begin, train_labels_end}),
          split({test_images_begin, test_images_end}, {test_labels_begin, test_labels_end})};
}

const std::vector<std::pair<std::string, std::string>>& imagenet_classes() {
  static const auto classes = [] {
    std::vector<std::pair<std::string, std::string>> all;
    for (std::string_view rest(imagenet_begin, imagenet_end); !rest.empty();) {
      const std::string_view line = take_line(rest);
      all.emplace_back(line.substr(0, line.find(' ')), line.substr(line.find(' ') + 1));
    }
    return all;
  }();
  return classes;
}

}  // namespace halfstep::data
