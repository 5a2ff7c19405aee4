// cuDNN's fast engines index with 32 bits, so a convolution of more elements is run on parts of its batch.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "halfstep/kernels/backend.h"

namespace halfstep::kernels::cuda {

/// The most images for which x and y each stay below 2^31 elements, evened out over the parts.
inline std::int64_t images_per_part(const Convolution& p) {
  const std::int64_t most = std::max<std::int64_t>(INT32_MAX / std::max(p.x_per_image(), p.y_per_image()), 1);
  return ceil_div(p.batch, ceil_div(p.batch, most));
}

/// If the result is w, the parts' results are summed in `sum`, which has room for w in its widened dtype.
inline void convolve_in_parts(Backend& backend, const Convolution& whole, std::int64_t images, void* x, void* w,
                              void* y, void* sum) {
  const bool sums = whole.result == Convolution::Result::w;
  const View weights{w, whole.dtype, {whole.w_size()}, {1}};
  const View total{sum, detail::widened(whole.dtype), weights.shape, {1}};
  const auto skip = [&](void* data, std::int64_t elements) {
    return static_cast<std::byte*>(data) + elements * size_of(whole.dtype);
  };
  if (sums) backend.fill_zero(sum, whole.w_size() * size_of(total.dtype));
  for (std::int64_t first = 0; first < whole.batch; first += images) {
    Convolution part = whole;
    part.batch = std::min(images, whole.batch - first);
    backend.convolve(part, skip(x, first * whole.x_per_image()), w, skip(y, first * whole.y_per_image()), nullptr);
    if (sums) backend.map(formula::Add(), total.dtype, total, std::array{total, weights});
  }
  if (sums) backend.map(formula::Copy(), total.dtype, weights, std::array{total});
}

}  // namespace halfstep::kernels::cuda
