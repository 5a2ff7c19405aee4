#include "halfstep/apps/data/images/image_set.h"

#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>

#include "halfstep/core/check.h"
#include "halfstep/core/driver.h"
#include "halfstep/core/layout.h"
#include "halfstep/core/philox.h"

namespace halfstep::data {
namespace {

/// Calls `work(i, is_this_thread)` for each i below `count`. These are not OpenMP's threads, which may be training.
void on_threads(int threads, std::int64_t count, const std::function<void(std::int64_t, bool)>& work) {
  std::atomic<std::int64_t> next = 0;
  const auto take_turns = [&](bool is_this_thread) {
    for (std::int64_t i = next++; i < count; i = next++) work(i, is_this_thread);
  };
  std::vector<std::future<void>> helpers;
  for (int t = 1; t < std::min<std::int64_t>(threads, count); ++t) {
    helpers.push_back(std::async(std::launch::async, take_turns, false));
  }
  take_turns(true);
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace

std::int64_t natural_side(const ImageSource& source) {
  constexpr std::int64_t largest = 224;
  const std::int64_t count = std::ssize(source.labels);
  const std::int64_t looked_at = std::min<std::int64_t>(count, 15);
  std::vector<std::int64_t> sides;
  for (std::int64_t i = 0; i < looked_at; ++i) {
    try {
      const Image image = source.read(i * count / looked_at, largest);
      sides.push_back(std::min({image.height, image.width, largest}));
    } catch (const Error&) {
      continue;  // The ImageSet will report it.
    }
  }
  std::ranges::sort(sides);
  return sides.empty() ? largest : sides[sides.size() / 2];
}

ImageSet::ImageSet(ImageSource source, const Framing& framing, const ImageSetOptions& options)
    : source_(std::move(source)), framing_(framing), entries_(source_.labels.size()) {
  const auto memory = static_cast<std::int64_t>(detail::driver(Device::cpu()).capacity());
  require(12 * framing.side * framing.side < memory / 64,
          "out of memory: images of {} pixels are too large to train on. Use a smaller --image-size.", framing.side);
  std::atomic<std::int64_t> room = options.cache_bytes.value_or(std::min(memory / 8, std::int64_t{4} << 30));
  on_threads(threads_, std::ssize(entries_), [&](std::int64_t i, bool is_this_thread) {
    Entry& entry = entries_[i] = scan(i);
    const std::int64_t left = room -= std::ssize(entry.image.pixels);
    if (left < 0) entry.image = Image();
    if (is_this_thread && options.progress) options.progress(i);
  });
  for (std::int64_t i = 0; i < std::ssize(entries_); ++i) {
    entries_[i].problem.empty() ? readable_.push_back(i) : problems_.push_back(entries_[i].problem);
  }
  const std::size_t bad = problems_.size();
  if (options.skip_any && !readable_.empty()) return;
  if (bad <= readable_.size() && (bad <= 5 || 10 * bad <= entries_.size())) return;
  if (entries_.size() == 1) fail("{}", problems_[0]);
  std::string first;
  for (std::size_t i = 0; i < std::min<std::size_t>(bad, 5); ++i) first += "\n  " + problems_[i];
  fail("{}: {} of {} images cannot be read, which is too many to skip. The first are:{}", source_.name, bad,
       entries_.size(), first);
}

// JPEG's own scaling is coarse, so it leaves the last factor of two to the filter.
Image ImageSet::decode(std::int64_t index) const { return source_.read(index, 2 * framing_.side); }

Image ImageSet::scale(const Image& decoded) const {
  return resize(decoded, static_cast<std::int64_t>(static_cast<double>(framing_.side) / framing_.crop),
                framing_.filter);
}

ImageSet::Entry ImageSet::scan(std::int64_t index) const {
  Entry entry;
  try {
    const Image decoded = decode(index);
    entry.digest = crc32_z(source_.labels[index], decoded.pixels.data(), decoded.pixels.size());
    entry.image = scale(decoded);
  } catch (const Error& error) {
    entry.problem = error.what();
    return entry;
  }
  const std::vector<std::uint8_t>& pixels = entry.image.pixels;
  for (std::size_t c = 0; c < 3; ++c) {
    std::int64_t sum = 0;
    std::int64_t squares = 0;
    for (std::size_t i = c; i < pixels.size(); i += 3) {
      sum += pixels[i];
      squares += pixels[i] * pixels[i];
    }
    entry.means[c] = 3 * static_cast<double>(sum) / static_cast<double>(pixels.size());
    entry.squares[c] = 3 * static_cast<double>(squares) / static_cast<double>(pixels.size());
  }
  return entry;
}

Normalisation ImageSet::measure(std::span<const std::int64_t> indices) const {
  Normalisation result;
  for (std::size_t c = 0; c < 3; ++c) {
    double mean = 0;
    double square = 0;
    for (const std::int64_t index : indices) {
      mean += entries_[index].means[c] / static_cast<double>(indices.size());
      square += entries_[index].squares[c] / static_cast<double>(indices.size());
    }
    result.mean[c] = mean / 255;
    // The floor keeps a channel that never varies from being divided by zero.
    result.std[c] = std::sqrt(std::max(square - mean * mean, 1.0)) / 255;
  }
  return result;
}

std::uint32_t ImageSet::digest(std::span<const std::int64_t> indices) const {
  uLong all = 0;
  for (const std::int64_t index : indices) {
    all = crc32_z(all, reinterpret_cast<const Bytef*>(&entries_[index].digest), sizeof(Entry::digest));
  }
  return all;
}

ImageSet::Square ImageSet::square_of(const Image& image, std::int64_t index,
                                     const std::optional<Augmentation>& how) const {
  const std::int64_t side = framing_.side;
  // The thread's generator and AdaHessian's probes have other streams.
  const detail::Philox philox{.seed = how ? how->seed : 0, .stream = std::uint64_t{1} << 62 | (how ? how->epoch : 0)};
  const detail::Philox::Block random = philox(std::ranges::lower_bound(readable_, index) - readable_.begin());
  const auto lines = [&](std::int64_t size, std::uint32_t word) {
    const std::int64_t first = how ? word % (size - side + 2 * how->shift + 1) - how->shift
                                   : std::llrint(static_cast<double>(size - side) / 2);
    std::vector<std::int64_t> chosen(side);
    for (std::int64_t i = 0; i < side; ++i) chosen[i] = std::clamp<std::int64_t>(first + i, 0, size - 1);
    return chosen;
  };
  Square square{lines(image.height, random.words[0]), lines(image.width, random.words[1])};
  if (how && how->flip && random.words[2] % 2 == 1) std::ranges::reverse(square.columns);
  return square;
}

Tensor ImageSet::batch(std::span<const std::int64_t> indices, const Normalisation& normalisation,
                       const std::optional<Augmentation>& augmentation) const {
  std::array<std::array<float, 256>, 3> values{};
  for (std::size_t c = 0; c < 3; ++c) {
    for (int level = 0; level < 256; ++level) {
      values[c][level] = static_cast<float>((level / 255.0 - normalisation.mean[c]) / normalisation.std[c]);
    }
  }
  const std::int64_t side = framing_.side;
  const Shape shape = {std::ssize(indices), 3, side, side};
  Tensor batch = detail::empty(shape, float32, Device::cpu(), detail::channels_last_strides(shape));
  const auto is_cached = [&](std::int64_t index) { return !entries_[index].image.pixels.empty(); };

  on_threads(std::ranges::all_of(indices, is_cached) ? 1 : threads_, shape[0],
             [&](std::int64_t n, bool /*is_this_thread*/) {
               const Image streamed = is_cached(indices[n]) ? Image() : scale(decode(indices[n]));
               const Image& image = is_cached(indices[n]) ? entries_[indices[n]].image : streamed;
               const Square square = square_of(image, indices[n], augmentation);
               float* out = static_cast<float*>(batch.data()) + n * side * side * 3;
               for (const std::int64_t row : square.rows) {
                 for (const std::int64_t column : square.columns) {
                   const std::uint8_t* pixel = &image.pixels[(row * image.width + column) * 3];
                   for (std::size_t c = 0; c < 3; ++c) *out++ = values[c][pixel[c]];
                 }
               }
             });
  return batch;
}

}  // namespace halfstep::data
