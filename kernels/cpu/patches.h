// Convolution as a matrix product: y = patches w^T. For one group, a row of `patches` holds the window under one output
// pixel, in a filter's order (R, S, C). It takes any problem, so it is the last resort for FP64 and without oneDNN.
#pragma once

#include "halfstep/kernels/shared/window.h"

namespace halfstep::kernels::cpu {

void convolve_by_patches(const Convolution& problem, void* x, void* w, void* y);

}  // namespace halfstep::kernels::cpu
