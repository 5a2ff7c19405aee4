// Converted copies of weights, and of activations that several ops read, by thread. A copy is data only, and is keyed
// by the weight's view and version, so it can neither go stale nor cut a gradient off.
//
// In training the cache only remembers what the tape or an optimizer keeps alive. Under NoGrad there is no tape, and
// the cache itself holds the copies of weights until the guard ends.
//
// Copies of all the weights would make 16 bits take more memory than FP32. So the tape saves the weight itself, which
// costs nothing, and the backward pass casts it again.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "halfstep/autograd/tape.h"
#include "halfstep/core/tensor.h"

namespace halfstep::detail {

/// The data of `tensor` as `dtype`.
Tensor cached_cast(const Tensor& tensor, DType dtype);

/// The rows of several row-major matrices, one after another, as `dtype`. Copies that lie so already are not made
/// again.
Tensor cached_join(std::span<const Tensor> weights, DType dtype);

/// What the tape saves in place of `tensor`, if that views a weight's copy which is better made again.
std::optional<Saved> saved_as_its_weight(const Tensor& tensor);

/// The dtype that a recorded op outside any checkpoint cast this parameter's present values to, if one did.
std::optional<DType> dtype_in_training(const Tensor& parameter);
/// Offers a copy of its present values, in its own layout, for as long as the caller keeps that alive.
void offer_cast(const Tensor& parameter, const Tensor& copy);

/// Where a back end may keep its own layout of a weight. Null outside NoGrad: training uses each layout once between
/// updates, so keeping it would cost memory and save nothing.
std::shared_ptr<void>* packed_weight_slot(const Tensor& weight);

void release_weight_copies();

}  // namespace halfstep::detail
