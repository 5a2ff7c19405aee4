#include "halfstep/autograd/ops/losses.h"

#include "halfstep/autograd/call.h"
#include "halfstep/autograd/ops/copies.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/indexing.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/autograd/twin.h"

namespace halfstep {

using namespace detail;

namespace {

/// The formulas are in kernels/shared/cross_entropy.h. The logits are (N, C).
void run_cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options,
                       kernels::CrossEntropy job) {
  job.shape = {logits.size(0), logits.size(1), widened(logits.dtype())};
  job.ignore_index = options.ignore_index;
  job.smoothing = options.label_smoothing;
  job.labels = data_of<std::int64_t>(labels);
  job.fault = backend_of(logits).fault();
  job.x = rows_of(logits);
  if (logits.numel() > 0) backend_of(logits).for_each_row(job);
}

Gradients cross_entropy_second_derivative(const Backward& b, const CrossEntropyOptions& options) {
  const Tensor logits = b.x(0);
  const Tensor g = b.x(2);
  if (context().recording) {
    const Twin twin = [&](const std::vector<Tensor>& in) { return plain_cross_entropy(in[0], b.x(1), options); };
    const Gradients both = differentiate_backward(twin, {logits}, g, {b.dy()});
    return {both[0], Tensor(), both[1]};
  }
  const Tensor u = contiguous(b.dy());
  Gradients out = {empty(u.shape(), u.dtype(), u.device()), Tensor(), empty(g.shape(), g.dtype(), g.device())};
  run_cross_entropy(
      logits, b.x(1), options,
      {.order = 2, .g = rows_of(g), .u = rows_of(u), .per_class = rows_of(out[0]), .per_row = rows_of(out[2])});
  return out;
}

Tensor cross_entropy_backward(const Tensor& logits, const Tensor& labels, const Tensor& g,
                              const CrossEntropyOptions& options) {
  const Call call(Op::cross_entropy_backward, {logits, labels, contiguous(g)});
  const Tensor gradient = empty(logits.shape(), logits.dtype(), logits.device());
  run_cross_entropy(logits, labels, options, {.order = 1, .g = rows_of(call[2]), .per_class = rows_of(gradient)});
  return call.record(gradient, keep::inputs,
                     [options](const Backward& b) { return cross_entropy_second_derivative(b, options); });
}

/// A loss for each row, in FP32 or wider.
Tensor row_losses(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  const Call call(Op::cross_entropy, {contiguous(logits), contiguous(labels)});
  const Tensor losses = empty(labels.shape(), widened(logits.dtype()), logits.device());
  run_cross_entropy(call[0], call[1], options, {.per_row = rows_of(losses)});
  return call.record(losses, keep::x0 | keep::x1, [options](const Backward& b) -> Gradients {
    return {cross_entropy_backward(b.x(0), b.x(1), b.dy(), options)};
  });
}

}  // namespace

Tensor detail::plain_cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  const Tensor ignored = labels == options.ignore_index;
  const Tensor log_p = log_softmax(cast(logits, widened(logits.dtype())), 1);
  Tensor score = squeeze(gather(log_p, 1, unsqueeze(where(ignored, 0, labels), 1)), 1);
  if (const double s = options.label_smoothing; s > 0) score = (1 - s) * score + s * mean(log_p, 1);
  return where(ignored, 0, -score);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  const Call call(Op::cross_entropy, {logits, labels}, {.kernel_widens = true});
  call.require_floating();
  require(labels.dtype() == int64 || labels.dtype() == uint8,
          "cross_entropy: labels must be class numbers of dtype int64, got {}. Convert them with hs::cast.",
          labels.dtype());
  require_fraction("cross_entropy", "label_smoothing", options.label_smoothing);
  const std::int64_t class_dim = logits.dim() > 1 ? 1 : 0;
  require(logits.dim() > 0 && logits.size(class_dim) > 0, "cross_entropy: needs logits (N, C, ...), got {}",
          logits.shape());
  Shape expected = logits.shape();
  expected.erase(class_dim);
  require(labels.shape() == expected, "cross_entropy: logits of shape {} need labels of shape {}, got {}",
          logits.shape(), expected, labels.shape());

  Tensor classes_last = call[0];
  for (std::int64_t d = class_dim; d + 1 < logits.dim(); ++d) classes_last = transpose(classes_last, d, d + 1);
  const Tensor flat_labels = flatten(cast(detach(labels), int64));
  Tensor loss = row_losses(reshape(classes_last, {labels.numel(), logits.size(class_dim)}), flat_labels, options);
  loss = options.reduction == Reduction::none ? reshape(loss, expected) : sum(loss);
  if (options.reduction == Reduction::mean) loss = loss / maximum(sum(flat_labels != options.ignore_index), 1);
  return cast(loss, call.dtype());
}

Tensor mse_loss(const Tensor& prediction, const Tensor& target, const LossOptions& options) {
  const Call call(Op::mse_loss, {prediction, target}, {.kernel_widens = true});
  call.require_floating();
  require(prediction.shape() == target.shape(),
          "mse_loss: the shapes must be equal, got {} and {}. Reshape one of them.", prediction.shape(),
          target.shape());
  const Tensor error = cast(call[0], widened(call.dtype())) - call[1];
  Tensor loss = error * error;
  if (options.reduction != Reduction::none) loss = options.reduction == Reduction::sum ? sum(loss) : mean(loss);
  return cast(loss, call.dtype());
}

}  // namespace halfstep
