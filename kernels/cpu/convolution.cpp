// Chooses how to convolve.
#include <algorithm>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/onednn.h"
#include "halfstep/kernels/cpu/patches.h"
#include "halfstep/kernels/cpu/winograd.h"

namespace halfstep::kernels::cpu {
namespace {

/// Without AMX, oneDNN finds a strided filter's gradient in BF16 at as little as half the rate of its matmul.
bool suits_patches(const Convolution& p) {
  return onednn::is_native(p.dtype) && p.result == Convolution::Result::w && p.width.stride > 1 && p.width.kernel > 1 &&
         p.groups == 1 && std::min(p.channels, p.filters) >= 32;
}

}  // namespace

void CpuBackend::convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed) {
  if (!onednn::has_matrix_unit(problem.dtype)) {
    // BF16 vectors are at best twice as fast as FP32's, and Winograd's way saves at least three products in four.
    if (suits_winograd(problem)) return convolve_winograd(problem, x, w, y);
    if (suits_patches(problem)) return convolve_by_patches(problem, x, w, y);
  }
  if (!onednn::convolve(problem, x, w, y, packed)) convolve_by_patches(problem, x, w, y);
}

}  // namespace halfstep::kernels::cpu
