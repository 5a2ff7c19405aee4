// The IDX format of MNIST and its relatives: 0, 0, a type code and a rank, a big-endian 32-bit size for each dimension,
// then the values.
#pragma once

#include <string>
#include <string_view>

#include "halfstep/apps/data/images/image_source.h"

namespace halfstep::data {

/// A file's name, for messages, and its bytes, which may be gzipped.
struct IdxFile {
  std::string name;
  std::string_view bytes;
};

ImageSource parse_idx(const IdxFile& images, const IdxFile& labels);
ImageSplits embedded_sample();

}  // namespace halfstep::data
