// Through oneDNN: convolution, and matmul in the 16-bit types that the processor has.
#pragma once

#include <memory>
#include <string>

#include "halfstep/kernels/shared/window.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels::cpu::onednn {

/// Without oneDNN, onednn_absent.cpp is built instead and declines everything.
extern const bool available;

std::string version();
bool is_native(DType dtype);
/// Whether the processor multiplies whole tiles of that type, as Intel's AMX does.
bool has_matrix_unit(DType dtype);

// These take what `Backend` takes. They return false, having done nothing, for a problem that oneDNN should not get.

bool matmul(const View& out, const View& a, const View& b, bool accumulate);

/// It also takes 16-bit types that the processor lacks, and widens them a few images at a time.
bool convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed);

}  // namespace halfstep::kernels::cpu::onednn
