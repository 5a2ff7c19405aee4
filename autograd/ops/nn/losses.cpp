// Losses that compare two tensors element by element. Cross entropy, which has kernels, is in a file of its own.
#include "halfstep/autograd/ops/nn/losses.h"

#include <limits>

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"

namespace halfstep {

using namespace detail;

namespace {

/// `formula` gets the prediction and the target in FP32 or wider.
template <class Formula>
Tensor elementwise_loss(Op op, const Tensor& prediction, const Tensor& target, Reduction reduction,
                        const Formula& formula) {
  const Call call(op, {prediction, target}, {.kernel_widens = true});
  call.require_floating();
  require(prediction.shape() == target.shape(), "{}: the shapes must be equal, got {} and {}. Reshape one of them.",
          call.name(), prediction.shape(), target.shape());
  const DType wide = widened(call.dtype());
  return cast(reduce_losses(formula(cast(prediction, wide), cast(target, wide)), reduction), call.dtype());
}

}  // namespace

Tensor detail::reduce_losses(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::batchmean) return sum(losses) / (losses.dim() > 0 ? losses.size(0) : 1);
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::sum ? sum(losses) : mean(losses);
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options) {
  return elementwise_loss(Op::mse_loss, prediction, target, options.reduction, [](const Tensor& x, const Tensor& t) {
    const Tensor error = x - t;
    return error * error;
  });
}

Tensor l1_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options) {
  return elementwise_loss(Op::l1_loss, prediction, target, options.reduction,
                          [](const Tensor& x, const Tensor& t) { return abs(x - t); });
}

// t log t tends to 0 with t. The inner `where` keeps log's infinity out of the gradient too.
Tensor kl_div(const Tensor& log_prediction, const Tensor& target, const KlDivOptions& options) {
  return elementwise_loss(Op::kl_div, log_prediction, target, options.reduction, [&](const Tensor& x, const Tensor& t) {
    if (options.log_target) return exp(t) * where(t == -std::numeric_limits<double>::infinity(), 0, t - x);
    const Tensor impossible = t == 0;
    return t * where(impossible, 0, log(where(impossible, 1, t)) - x);
  });
}

// -log sigmoid(x) = softplus(-x), which is exact where the sigmoid itself would round to 0 or 1.
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BinaryCrossEntropyOptions& options) {
  const auto weighted = [](const Tensor& terms, const Tensor& weight) {
    return weight.defined() ? terms * expand(weight, terms.shape()) : terms;
  };
  return elementwise_loss(
      Op::binary_cross_entropy_with_logits, logits, target, options.reduction, [&](const Tensor& x, const Tensor& t) {
        return weighted(weighted(t * softplus(-x), options.pos_weight) + (1 - t) * softplus(x), options.weight);
      });
}

}  // namespace halfstep
