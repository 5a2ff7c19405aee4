// Group norm and its gradient, on dense images (N, pixels, C). With E the mean over an image's group of channels,
// r = 1 / sqrt(E (x - E x)^2 + eps) and xh = (x - E x) r:
//
//   y = w xh + bias      dx = r (g w - E(g w) - xh E(g w xh))      dw = sum(g xh)      dbias = sum(g)
//
// Like batch norm, each takes three stages: sums down the channels, a few coefficients from those, and a linear
// combination of the inputs.
#pragma once

#include <cmath>

#include "halfstep/kernels/shared/rows/row_wise.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels {

/// The small arrays have `compute`, T below.
struct GroupNorm {
  enum class Stage : std::uint8_t { sums, solve, combine };
  /// The pixels whose sums are kept in T, before they are added up in double.
  static constexpr std::int64_t part_pixels = 64;

  Stage stage = Stage::sums;
  DType compute = DType::float32;
  std::int64_t images = 0;
  std::int64_t pixels = 0;
  std::int64_t channels = 0;
  std::int64_t groups = 0;
  double eps = 0;

  Rows x = {};
  Rows g = {};  ///< With it, the result is dx.
  Rows out = {};
  const void* w = nullptr;
  const void* bias = nullptr;
  void* statistics = nullptr;  ///< (2, N, C): E x and r. The forward pass writes them.
  void* sums = nullptr;        ///< (N, parts, 2, C): of a and a d, with d = x - centre, and a = d or else g.
  void* table = nullptr;       ///< (3, N, C): out = table[0] + table[1] (x - E x) + table[2] g.
  void* small = nullptr;       ///< (2, N, C): each image's share of dw and dbias.

  HALFSTEP_SHARED std::int64_t parts() const { return (pixels + part_pixels - 1) / part_pixels; }

  HALFSTEP_SHARED std::int64_t items() const {
    return images * (stage == Stage::solve ? groups : channels * (stage == Stage::sums ? parts() : pixels));
  }

  HALFSTEP_SHARED void operator()(std::int64_t item) const {
    compute == DType::float64 ? run<double>(item) : run<float>(item);
  }

  /// Plane `k` of an array (..., N, C).
  template <class T>
  HALFSTEP_SHARED T* plane(void* array, int k, std::int64_t n) const {
    return static_cast<T*>(array) + (k * images + n) * channels;
  }

  /// Until the mean is known the first pixel stands in for it, or a large mean would hide a small variance.
  template <class T>
  HALFSTEP_SHARED T centre(std::int64_t n, std::int64_t c) const {
    if (g.data != nullptr) return plane<T>(statistics, 0, n)[c];
    return detail::load<T>(x.data, x.dtype, n * pixels * channels + c);
  }

  template <class T>
  HALFSTEP_SHARED void run(std::int64_t item) const {
    if (stage == Stage::solve) return solve<T>(item / groups, item % groups);
    const std::int64_t c = item % channels;
    const std::int64_t row = item / channels;
    if (stage == Stage::combine) {
      const std::int64_t n = row / pixels;
      T value = plane<T>(table, 0, n)[c];
      value += plane<T>(table, 1, n)[c] * (detail::load<T>(x.data, x.dtype, item) - plane<T>(statistics, 0, n)[c]);
      if (g.data != nullptr) value += plane<T>(table, 2, n)[c] * detail::load<T>(g.data, g.dtype, item);
      return detail::store(out.data, out.dtype, item, value);
    }
    const std::int64_t n = row / parts();
    const std::int64_t first = row % parts() * part_pixels;
    const T middle = centre<T>(n, c);
    T totals[2] = {};
    for (std::int64_t pixel = first; pixel < first + part_pixels && pixel < pixels; ++pixel) {
      const std::int64_t at = (n * pixels + pixel) * channels + c;
      const T d = detail::load<T>(x.data, x.dtype, at) - middle;
      const T a = g.data != nullptr ? detail::load<T>(g.data, g.dtype, at) : d;
      totals[0] += a;
      totals[1] += a * d;
    }
    for (int k = 0; k < 2; ++k) static_cast<T*>(sums)[(2 * row + k) * channels + c] = totals[k];
  }

  template <class T>
  HALFSTEP_SHARED double total(int k, std::int64_t n, std::int64_t c) const {
    double all = 0;
    for (std::int64_t row = n * parts(); row < (n + 1) * parts(); ++row) {
      all += static_cast<T*>(sums)[(2 * row + k) * channels + c];
    }
    return all;
  }

  template <class T>
  HALFSTEP_SHARED void solve(std::int64_t n, std::int64_t group) const {
    const std::int64_t first = group * (channels / groups);
    const std::int64_t end = first + channels / groups;
    const auto count = static_cast<double>(pixels * (end - first));
    const T* weights = static_cast<const T*>(w);
    const auto set = [&](void* array, int k, std::int64_t c, double value) {
      plane<T>(array, k, n)[c] = static_cast<T>(value);
    };
    double mean = 0;
    double product = 0;
    if (g.data == nullptr) {
      const double origin = centre<T>(n, first);
      for (std::int64_t c = first; c < end; ++c) {
        const double shift = centre<T>(n, c) - origin;
        const double sum = total<T>(0, n, c);
        mean += (sum + static_cast<double>(pixels) * shift) / count;
        product += (total<T>(1, n, c) + shift * (2 * sum + static_cast<double>(pixels) * shift)) / count;
      }
      const double variance = product - mean * mean;
      const double r = 1 / std::sqrt((variance < 0 ? 0 : variance) + eps);
      for (std::int64_t c = first; c < end; ++c) {
        set(statistics, 0, c, origin + mean);
        set(statistics, 1, c, r);
        set(table, 0, c, static_cast<const T*>(bias)[c]);
        set(table, 1, c, weights[c] * r);
      }
      return;
    }
    const double r = plane<T>(statistics, 1, n)[first];
    for (std::int64_t c = first; c < end; ++c) {
      const double dw = total<T>(1, n, c) * r;
      const double dbias = total<T>(0, n, c);
      set(small, 0, c, dw);
      set(small, 1, c, dbias);
      mean += weights[c] * dbias / count;
      product += weights[c] * dw / count;
    }
    for (std::int64_t c = first; c < end; ++c) {
      set(table, 0, c, -r * mean);
      set(table, 1, c, -r * r * product);
      set(table, 2, c, r * weights[c]);
    }
  }
};

}  // namespace halfstep::kernels
