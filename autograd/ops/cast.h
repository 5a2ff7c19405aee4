// Ops that keep a tensor's values and change where or how they are held.
#pragma once

#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep {

// These return `x` itself if it already is what is asked for.
Tensor cast(const Tensor& x, DType dtype);
Tensor to(const Tensor& x, Device device);
Tensor contiguous(const Tensor& x);

Tensor clone(const Tensor& x);

/// The same data, off the tape.
Tensor detach(const Tensor& x);

/// Whether no element is NaN or infinite. It waits for the device.
bool all_finite(const std::vector<Tensor>& tensors);
bool all_finite(const Tensor& tensor);

/// Overwrites tensors with values, which are broadcast and converted to fit. If a value for a parameter that requires a
/// gradient is not finite, it writes none of them and returns false.
///
/// It is never recorded, so it refuses to write into a result on the tape, and takes a value on the tape only for a
/// parameter, a buffer, a gradient or an optimizer's state. It also refuses a copy that passes for a view.
bool assign(std::vector<Tensor> tensors, const std::vector<Tensor>& values);
bool assign(Tensor tensor, const Tensor& value);

namespace detail {

/// `x`, copied if it has other strides.
Tensor with_strides(const Tensor& x, const Shape& strides);
Tensor channels_last(const Tensor& x);

}  // namespace detail
}  // namespace halfstep
