// The geometry of convolution and pooling. Every image and weight is dense and channels-last.
#pragma once

#include <compare>
#include <cstdint>

#include "halfstep/core/element.h"

namespace halfstep::kernels {

/// How a window slides along the height or the width.
struct Axis {
  std::int64_t input = 0;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;
  /// For pooling: a last window may hang over the far edge, if it starts within the input.
  bool rounds_up = false;

  HALFSTEP_SHARED std::int64_t reach() const { return (kernel - 1) * dilation + 1; }
  HALFSTEP_SHARED std::int64_t output() const {
    const std::int64_t room = input + 2 * padding - reach();
    const std::int64_t whole = room / stride + 1;
    return whole + (rounds_up && room % stride != 0 && whole * stride < input + padding ? 1 : 0);
  }

  /// The input position under tap `tap` of output `position`, or -1 in the padding.
  HALFSTEP_SHARED std::int64_t source(std::int64_t position, std::int64_t tap) const {
    const std::int64_t at = position * stride - padding + tap * dilation;
    return at >= 0 && at < input ? at : -1;
  }

  /// The output position whose tap `tap` lies on input `position`, or -1.
  HALFSTEP_SHARED std::int64_t reader(std::int64_t position, std::int64_t tap) const {
    const std::int64_t at = position + padding - tap * dilation;
    return at >= 0 && at % stride == 0 && at / stride < output() ? at / stride : -1;
  }

  friend auto operator<=>(const Axis&, const Axis&) = default;
};

/// x: (N, C, H, W), w: (K, C / groups, R, S) and y: (N, K, P, Q). Any two give the third.
struct Convolution {
  enum class Result : std::uint8_t { y, x, w };

  Result result = Result::y;
  DType dtype = DType::float32;
  std::int64_t batch = 0;
  std::int64_t channels = 0;
  std::int64_t filters = 0;
  std::int64_t groups = 1;
  Axis height;
  Axis width;
  /// The result, y or x, already holds a bias, to be added before the one rounding.
  bool accumulate = false;
  /// What it holds is another part of a gradient, and a separate sum would round twice as well.
  bool may_round_twice = false;

  std::int64_t x_per_image() const { return channels * height.input * width.input; }
  std::int64_t y_per_image() const { return filters * height.output() * width.output(); }
  std::int64_t w_size() const { return filters * (channels / groups) * height.kernel * width.kernel; }

  friend auto operator<=>(const Convolution&, const Convolution&) = default;
};

/// Max pooling, x: (N, C, H, W) and y: (N, C, P, Q). `taps` has y's layout and says which tap of each window won.
struct Pooling {
  enum class Pass : std::uint8_t {
    choose,  ///< Writes y and taps. The first maximum wins, or a NaN.
    select,  ///< Writes y from given taps.
    spread,  ///< Writes x, the sum of the y that chose each place. It is select's transpose.
  };

  Pass pass = Pass::choose;
  DType dtype = DType::float32;
  DType taps_dtype = DType::uint8;
  std::int64_t batch = 0;
  std::int64_t channels = 0;
  Axis height;
  Axis width;
  void* x = nullptr;
  void* y = nullptr;
  void* taps = nullptr;

  /// Pixels of the tensor that the pass writes, over the whole batch.
  HALFSTEP_SHARED std::int64_t pixels() const {
    return batch * (pass == Pass::spread ? height.input * width.input : height.output() * width.output());
  }

  /// Calls `visitor(tap, offset)` for each pixel of the other tensor that written pixel `pixel` depends on.
  template <class Visitor>
  HALFSTEP_SHARED void for_each_tap(std::int64_t pixel, const Visitor& visitor) const {
    const bool back = pass == Pass::spread;
    const std::int64_t rows = back ? height.input : height.output();
    const std::int64_t columns = back ? width.input : width.output();
    const std::int64_t other_rows = back ? height.output() : height.input;
    const std::int64_t other_columns = back ? width.output() : width.input;
    const std::int64_t image = pixel / (rows * columns);
    const std::int64_t row = pixel / columns % rows;
    const std::int64_t column = pixel % columns;
    for (std::int64_t r = 0; r < height.kernel; ++r) {
      const std::int64_t h = back ? height.reader(row, r) : height.source(row, r);
      for (std::int64_t s = 0; h >= 0 && s < width.kernel; ++s) {
        const std::int64_t w = back ? width.reader(column, s) : width.source(column, s);
        if (w >= 0) visitor(r * width.kernel + s, ((image * other_rows + h) * other_columns + w) * channels);
      }
    }
  }

  /// Whether `value` takes the place of the best so far.
  template <class T>
  HALFSTEP_SHARED static bool beats(T value, T best, bool is_first) {
    return (value > best) | (value != value) | is_first;
  }
};

}  // namespace halfstep::kernels
