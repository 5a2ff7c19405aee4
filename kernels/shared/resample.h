// Interpolation and average pooling, on dense images (N, H, W, C). Along each axis an output is a weighted sum of a run
// of inputs. The gradient has the same form with the two sides exchanged, so one kernel serves all of them, at every
// order.
#pragma once

#include <algorithm>

#include "halfstep/kernels/shared/rows/row_wise.h"

namespace halfstep::kernels {

/// How `inputs` pixels become `outputs`.
struct Resampling {
  enum class Kind : std::uint8_t { nearest, bilinear, window, adaptive };
  /// Neither end ever goes back from one position to the next.
  struct Run {
    std::int64_t first;
    std::int64_t end;
  };

  Kind kind = Kind::nearest;
  std::int64_t inputs = 1;
  std::int64_t outputs = 1;
  /// To interpolate, output i lies at input (i + shift) numerator / denominator - shift.
  double numerator = 1;
  double denominator = 1;
  double shift = 0;
  std::int64_t window = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;

  HALFSTEP_SHARED double place(std::int64_t i) const {
    const double at = (static_cast<double>(i) + shift) * numerator / denominator - shift;
    return at < 0 ? 0 : std::min(at, static_cast<double>(inputs - 1));
  }

  HALFSTEP_SHARED Run sources(std::int64_t i) const {
    if (kind == Kind::adaptive) return {i * inputs / outputs, ((i + 1) * inputs + outputs - 1) / outputs};
    if (kind == Kind::window) {
      const std::int64_t first = i * stride - padding;
      return {first < 0 ? 0 : first, std::min(first + window, inputs)};
    }
    // The nearest pixel is found in FP32 as in PyTorch, so that a model that was trained there picks the same.
    const double at =
        kind == Kind::bilinear ? place(i) : static_cast<float>(i) * static_cast<float>(numerator / denominator);
    const std::int64_t first = std::min(static_cast<std::int64_t>(at), inputs - 1);
    return {first, std::min(first + (kind == Kind::bilinear ? 2 : 1), inputs)};
  }

  /// The outputs that have input j among their sources.
  HALFSTEP_SHARED Run readers(std::int64_t j) const {
    std::int64_t bounds[2] = {};
    for (int k = 0; k < 2; ++k) {
      for (std::int64_t high = outputs; bounds[k] < high;) {
        const std::int64_t middle = (bounds[k] + high) / 2;
        const bool is_before = (k == 0 ? sources(middle).end : sources(middle).first) <= j;
        (is_before ? bounds[k] : high) = is_before ? middle + 1 : middle;
      }
    }
    return {bounds[0], bounds[1]};
  }

  HALFSTEP_SHARED double weight(std::int64_t i, std::int64_t j) const {
    const Run run = sources(i);
    if (kind == Kind::bilinear) {
      return j == run.first ? 1 - (place(i) - static_cast<double>(j)) : place(i) - static_cast<double>(run.first);
    }
    // Padding counts in a window's mean, but what ceil_mode adds beyond it does not.
    const std::int64_t count =
        kind == Kind::window ? std::min(window, inputs + 2 * padding - i * stride) : run.end - run.first;
    return 1 / static_cast<double>(count);
  }
};

/// A row for each position that is written: the first that it reads, their number, and their weights.
struct Taps {
  double* rows = nullptr;
  std::int64_t width = 0;
  std::int64_t written = 0;
  std::int64_t read = 0;

  HALFSTEP_SHARED std::int64_t first(std::int64_t i) const { return static_cast<std::int64_t>(rows[i * width]); }
  HALFSTEP_SHARED std::int64_t count(std::int64_t i) const { return static_cast<std::int64_t>(rows[i * width + 1]); }
  HALFSTEP_SHARED double* weights(std::int64_t i) const { return rows + i * width + 2; }
};

/// The device fills the table itself, so that a graph can capture it.
struct FindTaps {
  Resampling axis;
  bool is_gradient;
  Taps taps;

  HALFSTEP_SHARED std::int64_t items() const { return taps.written; }
  HALFSTEP_SHARED Resampling::Run run_of(std::int64_t i) const {
    return is_gradient ? axis.readers(i) : axis.sources(i);
  }

  HALFSTEP_SHARED void operator()(std::int64_t i) const {
    const Resampling::Run run = run_of(i);
    taps.rows[i * taps.width] = static_cast<double>(run.first);
    taps.rows[i * taps.width + 1] = static_cast<double>(run.end - run.first);
    for (std::int64_t j = run.first; j < run.end; ++j) {
      taps.weights(i)[j - run.first] = is_gradient ? axis.weight(j, i) : axis.weight(i, j);
    }
  }
};

/// An item is an element of `out`.
struct Resample {
  Rows out;
  Rows x;
  std::int64_t images;
  std::int64_t channels;
  Taps down;
  Taps across;

  HALFSTEP_SHARED std::int64_t items() const { return images * down.written * across.written * channels; }

  HALFSTEP_SHARED void operator()(std::int64_t item) const {
    x.dtype == DType::float64 ? run<double>(item) : run<float>(item);
  }

  template <class T>
  HALFSTEP_SHARED void run(std::int64_t item) const {
    const std::int64_t column = item / channels % across.written;
    const std::int64_t line = item / channels / across.written;
    const std::int64_t row = line % down.written;
    const std::int64_t top = line / down.written * down.read + down.first(row);
    T total = 0;
    for (std::int64_t j = 0; j < across.count(column); ++j) {
      T upright = 0;
      for (std::int64_t i = 0; i < down.count(row); ++i) {
        const std::int64_t at = ((top + i) * across.read + across.first(column) + j) * channels + item % channels;
        upright += static_cast<T>(down.weights(row)[i]) * detail::load<T>(x.data, x.dtype, at);
      }
      total += static_cast<T>(across.weights(column)[j]) * upright;
    }
    detail::store(out.data, out.dtype, item, total);
  }
};

}  // namespace halfstep::kernels
