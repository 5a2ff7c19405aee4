// A convolution's weight gradient in BF16, on AMX. Each product sums over 32 images at one pixel. So any tap, stride or
// padding only chooses which pixels meet, and no window is ever copied.
#pragma once

#include "halfstep/kernels/shared/conv_pool.h"

namespace halfstep::kernels::cpu::amx {

/// Whether the processor has the tiles, and the system lets this process use them.
bool is_usable();

/// Whether the kernel applies to the problem, and fills most of each tile.
bool suits(const Convolution& problem);

/// It takes any batch. `on_hardware` is false for the plain twin of the tiles.
void weight_gradient(const Convolution& problem, const void* x, void* w, const void* y, bool on_hardware = true);

}  // namespace halfstep::kernels::cpu::amx
