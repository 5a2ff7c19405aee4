#pragma once

#include <cstdint>

#include "halfstep/kernels/shared/dropout.h"
#include "halfstep/kernels/shared/group_norm.h"
#include "halfstep/kernels/shared/resample.h"

namespace halfstep::kernels::cpu {

void run_job(const GroupNorm& job);
void run_job(const Resample& job);

/// Multiplies `count` values by the mask's factors from position `first` on. `out` may be `values`.
template <class T>
void apply_mask(T* out, const T* values, const DropoutMask& mask, std::int64_t first, std::int64_t count);

}  // namespace halfstep::kernels::cpu
