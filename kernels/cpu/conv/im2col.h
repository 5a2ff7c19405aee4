// Convolution as a matmul: y = patches w^T. For one group, a row of `patches` holds the window under one output
// pixel, in a weight's order (R, S, C). It takes any problem, so it is the last resort for FP64 and without oneDNN.
#pragma once

#include "halfstep/kernels/shared/conv_pool.h"

namespace halfstep::kernels::cpu {

void convolve_by_im2col(const Convolution& problem, void* x, void* w, void* y);

}  // namespace halfstep::kernels::cpu
