// A 16-bit weight cannot take a step that is much smaller than itself: the sum rounds back. So steps are taken on an
// FP32 master, of which the weight is the rounding.
#pragma once

#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"

namespace halfstep::detail {

/// Brings `master` up to date, and returns it. Where it no longer rounds to the weight, somebody has written to that,
/// and it starts again from there. It gets the weight's layout. The tape must be off.
inline const Tensor& master_of(const Tensor& weight, Tensor& master) {
  if (!master.defined()) return master = copy_of(weight, float32);
  master = with_strides(to(master, weight.device()), dense_strides(weight));
  copy_into(master, where(cast(master, weight.dtype()) == weight, master, weight));
  return master;
}

}  // namespace halfstep::detail
