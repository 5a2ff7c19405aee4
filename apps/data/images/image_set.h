// A source's images at the size that a model takes, and the batches made from them.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "halfstep/apps/data/images/image_source.h"
#include "halfstep/core/tensor.h"

namespace halfstep::data {

/// Of each channel's values, on a scale from 0 to 1. The defaults are ImageNet's.
struct Normalisation {
  std::array<double, 3> mean = {0.485, 0.456, 0.406};
  std::array<double, 3> std = {0.229, 0.224, 0.225};
};

/// An image's shorter side is scaled to `side / crop`, and a square of `side` is cut from it.
struct Framing {
  std::int64_t side = 224;
  double crop = 1;
  Filter filter = Filter::bilinear;
};

/// Without one, the square is the central one.
struct Augmentation {
  /// The square lies anywhere in the image, or up to this many pixels beyond its edge, which is then repeated.
  std::int64_t shift = 0;
  /// Mirrors half of the images.
  bool flip = false;
  /// What happens to an image depends only on these and on its place among the readable ones.
  std::uint64_t seed = 0;
  std::uint64_t epoch = 0;
};

struct ImageSetOptions {
  /// Images beyond it are decoded again for each batch. By default an eighth of the machine's memory, up to 4 GiB.
  std::optional<std::int64_t> cache_bytes = {};
  /// It is called on the constructor's thread.
  std::function<void(std::int64_t done)> progress = {};
  /// It throws only if no image can be read.
  bool skip_any = false;
};

/// The shorter side that the source's images typically have, up to 224.
std::int64_t natural_side(const ImageSource& source);

class ImageSet {
 public:
  /// Reads every image once, on all threads, so that a bad one is found before any training. It throws if none can be
  /// read, or many cannot.
  ImageSet(ImageSource source, const Framing& framing, const ImageSetOptions& options = {});

  /// The indices of those that could be read, and a message for each of the others.
  const std::vector<std::int64_t>& readable() const { return readable_; }
  const std::vector<std::string>& problems() const { return problems_; }

  /// It is empty for one that was read.
  const std::string& problem(std::int64_t index) const { return entries_[index].problem; }

  Normalisation measure(std::span<const std::int64_t> indices) const;
  /// Changes if any of their pixels or labels does.
  std::uint32_t digest(std::span<const std::int64_t> indices) const;

  /// FP32, (N, 3, side, side), on the CPU. Several threads may call it at once.
  Tensor batch(std::span<const std::int64_t> indices, const Normalisation& normalisation,
               const std::optional<Augmentation>& augmentation = {}) const;

  // For the library's own use.
  /// It is empty if the image is not cached.
  const Image& cached(std::int64_t index) const { return entries_[index].image; }
  /// The rows and columns of an image that a square is made of.
  struct Square {
    std::vector<std::int64_t> rows;
    std::vector<std::int64_t> columns;
  };
  /// `image` is the scaled one of that index.
  Square square_of(const Image& image, std::int64_t index, const std::optional<Augmentation>& how) const;

 private:
  struct Entry {
    /// It has no pixels if it is not cached.
    Image image;
    std::string problem;
    std::uint32_t digest = 0;
    /// Of each channel's values, and of their squares.
    std::array<double, 3> means = {};
    std::array<double, 3> squares = {};
  };

  Image decode(std::int64_t index) const;
  Image scale(const Image& decoded) const;
  Entry scan(std::int64_t index) const;

  ImageSource source_;
  Framing framing_;
  int threads_ = num_threads();
  std::vector<Entry> entries_;
  std::vector<std::int64_t> readable_;
  std::vector<std::string> problems_;
};

}  // namespace halfstep::data
