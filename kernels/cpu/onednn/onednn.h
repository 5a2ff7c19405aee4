// Through oneDNN: convolution, and matmul in the 16-bit types that the processor has.
#pragma once

#include <memory>
#include <string>

#include "halfstep/kernels/shared/conv_pool.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels::cpu::onednn {

/// Without oneDNN, onednn_absent.cpp is built instead and declines everything.
extern const bool available;

std::string version();
bool is_native(DType dtype);
/// Whether the processor multiplies whole tiles of that type, as Intel's AMX does.
bool has_matrix_unit(DType dtype);

/// Frees the plans of all threads.
void drop_plans();

/// Whether a weight gradient is best found by giving each thread some of the images, and adding up their results.
inline bool splits_by_images(const Convolution& p, int threads) {
  return p.result == Convolution::Result::w && p.batch >= threads &&
         (threads - 1) * p.w_size() <= p.batch * (p.x_per_image() + p.y_per_image());
}

// These take what `Backend` takes. They return false, having done nothing, for a problem that oneDNN should not get.

bool matmul(const View& out, const View& a, const View& b, bool accumulate);

/// It also takes 16-bit types that the processor lacks, and widens them a few images at a time.
bool convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed);

}  // namespace halfstep::kernels::cpu::onednn
