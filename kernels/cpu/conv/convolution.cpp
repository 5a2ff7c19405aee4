// Chooses how to convolve.
#include <algorithm>

#include "halfstep/kernels/cpu/amx/weight_gradient.h"
#include "halfstep/kernels/cpu/conv/im2col.h"
#include "halfstep/kernels/cpu/conv/winograd.h"
#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/onednn/onednn.h"
#include "halfstep/kernels/cpu/parallel.h"

namespace halfstep::kernels::cpu {
namespace {

/// Some weight gradients in a native 16-bit type are better found by a matmul.
bool suits_im2col(const Convolution& p) {
  if (!onednn::is_native(p.dtype) || p.result != Convolution::Result::w || p.groups != 1) return false;
  // oneDNN's own way to divide these among threads needs a core for each.
  if (!onednn::splits_by_images(p, apply_thread_count())) return true;
  // Without AMX, oneDNN finds a strided weight gradient at as little as half the rate of its matmul.
  return !onednn::has_matrix_unit(p.dtype) && p.width.stride > 1 && p.width.kernel > 1 &&
         std::min(p.channels, p.filters) >= 32;
}

}  // namespace

void CpuBackend::convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed) {
  if (amx::suits(problem) && amx::is_usable()) return amx::weight_gradient(problem, x, w, y);
  // BF16 vectors are at best twice as fast as FP32's, and Winograd's way saves at least three products in four.
  if (!onednn::has_matrix_unit(problem.dtype) && suits_winograd(problem)) return convolve_winograd(problem, x, w, y);
  if (suits_im2col(problem)) return convolve_by_im2col(problem, x, w, y);
  if (!onednn::convolve(problem, x, w, y, packed)) convolve_by_im2col(problem, x, w, y);
}

}  // namespace halfstep::kernels::cpu
