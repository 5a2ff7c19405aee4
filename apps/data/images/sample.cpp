// The assembler copies the sample's files into the program, so that it needs nothing beside it.
#include "halfstep/apps/data/images/idx.h"

#define HALFSTEP_EMBED(symbol, file)                                                                       \
  asm(".pushsection .rodata\n" #symbol "_begin: .incbin \"" HALFSTEP_SAMPLE_FOLDER "/" file "\"\n" #symbol \
      "_end:\n.popsection");                                                                               \
  extern "C" [[gnu::visibility("hidden")]] const char symbol##_begin[], symbol##_end[]

HALFSTEP_EMBED(train_images, "train-images-idx3-ubyte.gz");
HALFSTEP_EMBED(train_labels, "train-labels-idx1-ubyte.gz");
HALFSTEP_EMBED(test_images, "t10k-images-idx3-ubyte.gz");
HALFSTEP_EMBED(test_labels, "t10k-labels-idx1-ubyte.gz");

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

}  // namespace halfstep::data
