#include "halfstep/kernels/cpu/conv/im2col.h"

#include <algorithm>
#include <cstring>

#include "halfstep/kernels/cpu/matmul/gemm.h"
#include "halfstep/kernels/cpu/onednn/onednn.h"
#include "halfstep/kernels/cpu/parallel.h"

namespace halfstep::kernels::cpu {
namespace {

using Result = Convolution::Result;

/// About how much of `patches` exists at once: little enough to stay in the cache.
constexpr std::int64_t slice_elements = 1 << 21;

/// Calls `visitor(place in patches, place in images)` for each tap along a row of the output, counted over all images.
/// In the padding the second is -1.
template <class Visitor>
void for_each_tap(const Convolution& p, std::int64_t row, const Visitor& visitor) {
  const std::int64_t channels = p.channels / p.groups;
  const std::int64_t columns = p.width.output();
  const std::int64_t image = row / p.height.output() * p.x_per_image();
  for (std::int64_t r = 0; r < p.height.kernel; ++r) {
    const std::int64_t h = p.height.source(row % p.height.output(), r);
    for (std::int64_t column = 0; column < columns; ++column) {
      for (std::int64_t s = 0; s < p.width.kernel; ++s) {
        const std::int64_t w = p.width.source(column, s);
        visitor((((row * columns + column) * p.height.kernel + r) * p.width.kernel + s) * channels,
                h >= 0 && w >= 0 ? image + (h * p.width.input + w) * p.channels : -1);
      }
    }
  }
}

void gather(const Convolution& p, std::int64_t images, const StridedRun& patches, const StridedRun& x) {
  const auto bytes = static_cast<std::size_t>(p.channels / p.groups * size_of(p.dtype));
  parallel_for(images * p.height.output(), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      for_each_tap(p, row, [=](std::int64_t place, std::int64_t at) {
        void* tap = patches.from(place).data();
        at < 0 ? std::memset(tap, 0, bytes) : std::memcpy(tap, x.from(at).data(), bytes);
      });
    }
  });
}

/// Windows overlap, so a thread takes whole images.
template <class T>
void scatter(const Convolution& p, std::int64_t images, const StridedRun& patches, const StridedRun& x) {
  const std::int64_t channels = p.channels / p.groups;
  const auto* terms = static_cast<const T*>(patches.data());
  auto* sums = static_cast<T*>(x.data());
  share_out(images, [&](std::int64_t image) {
    for (std::int64_t row = 0; row < p.height.output(); ++row) {
      for_each_tap(p, image * p.height.output() + row, [=](std::int64_t place, std::int64_t at) {
        for (std::int64_t c = 0; at >= 0 && c < channels; ++c) sums[at + c] += terms[place + c];
      });
    }
  });
}

void run_natively_if_possible(const Matmul& p) {
  const auto view = [](const Matrix& m) {
    return View{m.data, m.dtype, {1, m.rows, m.columns}, {m.rows * m.columns, m.row_stride, m.column_stride}};
  };
  if (!onednn::matmul(view(p.out), view(p.a), view(p.b), p.accumulate)) p.run();
}

/// A gradient's place holds zeros or a bias, and has FP32 or FP64.
void convolve_in_slices(const Convolution& p, const StridedRun& x, const StridedRun& w, const StridedRun& y) {
  const std::int64_t channels = p.channels / p.groups;
  const std::int64_t filters = p.filters / p.groups;
  const std::int64_t pixels = p.height.output() * p.width.output();
  const std::int64_t window = p.height.kernel * p.width.kernel * channels;
  const std::int64_t slice = ceil_div(p.batch, ceil_div(p.batch * pixels * window, slice_elements));
  const Workspace<std::byte> room(slice * pixels * window * size_of(x.dtype()));
  const StridedRun patches(room.data(), x.dtype());

  for (std::int64_t first = 0; first < p.batch; first += slice) {
    const std::int64_t images = std::min(slice, p.batch - first);
    for (std::int64_t group = 0; group < p.groups; ++group) {
      const StridedRun image = x.from(first * p.x_per_image() + group * channels);
      const Matrix patch_matrix{patches.data(), x.dtype(), images * pixels, window, window};
      const Matrix w_matrix{w.from(group * filters * window).data(), w.dtype(), filters, window, window};
      const Matrix y_matrix{y.from(first * p.y_per_image() + group * filters).data(), y.dtype(), images * pixels,
                            filters, p.filters};
      if (p.result == Result::x) {
        Matmul{patch_matrix, y_matrix, w_matrix}.run();
        p.dtype == float64 ? scatter<double>(p, images, patches, image) : scatter<float>(p, images, patches, image);
        continue;
      }
      gather(p, images, patches, image);
      if (p.result == Result::y) {
        Matmul{y_matrix, patch_matrix, w_matrix.transposed(), p.accumulate}.run();
      } else {
        run_natively_if_possible({w_matrix, y_matrix.transposed(), patch_matrix, true});
      }
    }
  }
}

}  // namespace

void convolve_by_im2col(const Convolution& p, void* x, void* w, void* y) {
  const StridedRun xs(x, p.dtype);
  const StridedRun ws(w, p.dtype);
  const StridedRun ys(y, p.dtype);
  if (p.result == Result::y) return convolve_in_slices(p, xs, ws, ys);

  // A gradient is a sum of many products, so a 16-bit one is summed in FP32 and rounded at the end.
  const StridedRun& gradient = p.result == Result::x ? xs : ws;
  const std::int64_t size = p.result == Result::x ? p.batch * p.x_per_image() : p.w_size();
  const Workspace<float> wide(is_16_bit(p.dtype) ? size : 0);
  const StridedRun sums = is_16_bit(p.dtype) ? StridedRun(wide.data(), float32) : gradient;
  if (!p.accumulate) std::memset(sums.data(), 0, size * size_of(sums.dtype()));
  if (p.accumulate && is_16_bit(p.dtype)) widen_array(wide.data(), gradient, size);
  p.result == Result::x ? convolve_in_slices(p, sums, ws, ys) : convolve_in_slices(p, xs, sums, ys);
  if (is_16_bit(p.dtype)) round_array(gradient, wide.data(), size);
}

}  // namespace halfstep::kernels::cpu
