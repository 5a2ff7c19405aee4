#pragma once

#include <cstring>

#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu {

/// Copies matrices to `data`, by rows or by columns as they were, with zeros that bring `dimension` to `size`.
inline View padded_copy(const View& from, std::size_t dimension, std::int64_t size, void* data) {
  auto* const room = static_cast<std::byte*>(data);
  const std::size_t inner = from.strides[2] == 1 ? 2 : 1;
  const std::size_t outer = 3 - inner;
  View to{room, from.dtype, from.shape, {0, 1, 1}};
  to.shape[dimension] = size;
  to.strides[outer] = to.shape[inner];
  to.strides[0] = to.shape[1] * to.shape[2];
  const std::int64_t bytes = to.shape[inner] * size_of(to.dtype);
  const std::int64_t grain = ceil_div(thread_grain, to.shape[inner]);
  parallel_for(to.shape[0] * to.shape[outer], grain, [&](std::int64_t begin, std::int64_t end) {
    std::memset(room + begin * bytes, 0, (end - begin) * bytes);
    for (std::int64_t i = begin; i < end; ++i) {
      const std::int64_t matrix = i / to.shape[outer];
      const std::int64_t line = i % to.shape[outer];
      if (line >= from.shape[outer]) continue;
      const StridedRun source =
          StridedRun(from.data, from.dtype).from(matrix * from.strides[0] + line * from.strides[outer]);
      std::memcpy(room + i * bytes, source.data(), from.shape[inner] * size_of(from.dtype));
    }
  });
  return to;
}

}  // namespace halfstep::kernels::cpu
