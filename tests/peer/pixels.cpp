// Decodes each image to FOLDER/N.safetensors, for photos.py to compare.
#include <halfstep/halfstep.h>

#include <iostream>

#include "halfstep/apps/data/images/image.h"

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: ./run exec tests/peer/pixels.cpp FOLDER IMAGE...\n";
    return 2;
  }
  for (int i = 2; i < argc; ++i) {
    halfstep::data::Image image = halfstep::data::read_image(argv[i]);
    halfstep::save(std::filesystem::path(argv[1]) / (std::to_string(i - 2) + ".safetensors"),
                   {{"pixels", halfstep::from_blob(image.pixels.data(), {image.height, image.width, 3})}});
  }
}
