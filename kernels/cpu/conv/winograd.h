// Winograd's F(4x4, 3x3) convolution (Lavin and Gray, arXiv 1509.09308). A 4x4 tile of output comes from the 6x6 tile
// of input under it, d, and a 3x3 filter, g, in 36 products where the direct way takes 144:
//
//   y = A' [(G g G') * (B' d B)] A           ' transposes, and * is elementwise
//
// Summed over channels and taken for many tiles, the 36 products are 36 matmuls. All arithmetic is FP32, with a few
// times the direct way's rounding error. A value that is not finite spoils the whole tiles that it lies under.
//
// Larger tiles save more: 7x7 takes 81 products for 441, and 8x8 takes 100 for 576. Their error is up to 2e-5 of the
// result's norm. Only BF16 gets them, since its own rounding is eighty times that.
#pragma once

#include "halfstep/kernels/shared/conv_pool.h"

namespace halfstep::kernels::cpu {

/// Whether it applies to the problem, and is faster.
bool suits_winograd(const Convolution& problem);

void convolve_winograd(const Convolution& problem, void* x, void* w, void* y);

}  // namespace halfstep::kernels::cpu
