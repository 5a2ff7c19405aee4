// Chooses how to convolve. The last resort, for FP64 and builds without oneDNN, is a matrix product: y = patches w^T.
// For one image and group, row p of `patches` holds the window under output pixel p, in a filter's order (R, S, C).
#include <algorithm>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/gemm.h"
#include "halfstep/kernels/cpu/line.h"
#include "halfstep/kernels/cpu/onednn.h"
#include "halfstep/kernels/cpu/winograd.h"

namespace halfstep::kernels::cpu {
namespace {

using Result = Convolution::Result;

/// Calls `visitor(patch offset, image offset)` for each tap of each output pixel that lies inside the image.
template <class Visitor>
void for_each_tap(const Convolution& p, const Visitor& visitor) {
  std::int64_t place = 0;
  for (std::int64_t row = 0; row < p.height.output(); ++row) {
    for (std::int64_t column = 0; column < p.width.output(); ++column) {
      for (std::int64_t r = 0; r < p.height.kernel; ++r) {
        for (std::int64_t s = 0; s < p.width.kernel; ++s, place += p.channels / p.groups) {
          const std::int64_t h = p.height.source(row, r);
          const std::int64_t w = p.width.source(column, s);
          if (h >= 0 && w >= 0) visitor(place, (h * p.width.input + w) * p.channels);
        }
      }
    }
  }
}

template <class T>
void convolve_by_patches(const Convolution& p, T* x, T* w, T* y) {
  const std::int64_t channels = p.channels / p.groups;
  const std::int64_t filters = p.filters / p.groups;
  const std::int64_t pixels = p.height.output() * p.width.output();
  const std::int64_t window = p.height.kernel * p.width.kernel * channels;
  const Workspace<T> workspace(pixels * window);
  T* patches = workspace.data();
  if (p.result == Result::x) std::fill_n(x, p.batch * p.x_per_image(), T(0));
  std::fill_n(patches, pixels * window, T(0));  // The taps in the padding are never written.

  for (std::int64_t n = 0; n < p.batch; ++n) {
    for (std::int64_t group = 0; group < p.groups; ++group) {
      T* image = x + n * p.x_per_image() + group * channels;
      T* output = y + n * p.y_per_image() + group * filters;
      T* filter = w + group * filters * window;
      const Matrix patch_matrix{patches, detail::dtype_of<T>(), pixels, window, window};
      const Matrix w_matrix{filter, detail::dtype_of<T>(), filters, window, window};
      const Matrix y_matrix{output, detail::dtype_of<T>(), pixels, filters, p.filters};

      if (p.result == Result::x) {
        Product{patch_matrix, y_matrix, w_matrix}.run();
        for_each_tap(p, [&](std::int64_t place, std::int64_t at) {
          for (std::int64_t c = 0; c < channels; ++c) image[at + c] += patches[place + c];
        });
        continue;
      }
      for_each_tap(p, [&](std::int64_t place, std::int64_t at) { std::copy_n(image + at, channels, patches + place); });
      if (p.result == Result::y) {
        Product{y_matrix, patch_matrix, w_matrix.transposed(), p.accumulate}.run();
      } else {
        Product{w_matrix, y_matrix.transposed(), patch_matrix, n > 0}.run();
      }
    }
  }
}

void convolve_widened(const Convolution& p, void* x, void* w, void* y) {
  struct Operand {
    Result role;
    Line stored;
    std::int64_t size;
    Workspace<float> wide{size};
  };
  const Operand operands[] = {{Result::x, Line(x, p.dtype), p.batch * p.x_per_image()},
                              {Result::w, Line(w, p.dtype), p.w_size()},
                              {Result::y, Line(y, p.dtype), p.batch * p.y_per_image()}};
  for (const Operand& operand : operands) {
    if (operand.role != p.result || p.accumulate) widen_array(operand.wide.data(), operand.stored, operand.size);
  }
  convolve_by_patches(p, operands[0].wide.data(), operands[1].wide.data(), operands[2].wide.data());
  for (const Operand& operand : operands) {
    if (operand.role == p.result) round_array(operand.stored, operand.wide.data(), operand.size);
  }
}

}  // namespace

void CpuBackend::convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed) {
  // BF16 vectors are at best twice as fast as FP32's, and Winograd's way saves three products in four.
  if (!onednn::has_matrix_unit(problem.dtype) && suits_winograd(problem)) return convolve_winograd(problem, x, w, y);
  if (onednn::convolve(problem, x, w, y, packed)) return;
  if (is_16_bit(problem.dtype)) return convolve_widened(problem, x, w, y);
  const auto convolve_as = [&]<class T>(T /*type*/) {
    convolve_by_patches(problem, static_cast<T*>(x), static_cast<T*>(w), static_cast<T*>(y));
  };
  problem.dtype == float64 ? convolve_as(double()) : convolve_as(float());
}

}  // namespace halfstep::kernels::cpu
