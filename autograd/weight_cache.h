// Converted copies of weights, and of activations that several ops read, by thread. A copy is data only, and is keyed
// by the weight's view and version, so it can neither go stale nor cut a gradient off.
//
// In training the cache only remembers what the tape keeps alive anyway, and so costs no memory. Under NoGrad there is
// no tape, and the cache itself holds the copies of weights until the guard ends.
#pragma once

#include <memory>

#include "halfstep/core/tensor.h"

namespace halfstep::detail {

/// The data of `tensor` as `dtype`.
Tensor cached_cast(const Tensor& tensor, DType dtype);

/// Where a back end may keep its own layout of a filter. Null outside NoGrad: training uses each layout once between
/// updates, so keeping it would cost memory and save nothing.
std::shared_ptr<void>* packed_filter_slot(const Tensor& filter);

void release_weight_copies();

}  // namespace halfstep::detail
