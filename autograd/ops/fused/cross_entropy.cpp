#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/fused/twin.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/autograd/ops/nn/losses.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"

namespace halfstep {

using namespace detail;

namespace {

/// The formulas are in kernels/shared/rows/cross_entropy.h. The logits are (N, C).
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
  const auto twin = [&] {
    const Twin plain = [&](const std::vector<Tensor>& in) { return plain_cross_entropy(in[0], b.x(1), options); };
    const Gradients both = differentiate_backward(plain, {logits}, g, {b.dy()});
    return Gradients{both[0], Tensor(), both[1]};
  };
  const auto kernel = [&] {
    const Tensor u = contiguous(b.dy());
    Gradients out = {empty(u.shape(), u.dtype(), u.device()), Tensor(), empty(g.shape(), g.dtype(), g.device())};
    run_cross_entropy(
        logits, b.x(1), options,
        {.order = 2, .g = rows_of(g), .u = rows_of(u), .per_class = rows_of(out[0]), .per_row = rows_of(out[2])});
    return out;
  };
  return kernel_or_twin(kernel, twin);
}

Tensor cross_entropy_backward(const Tensor& logits, const Tensor& labels, const Tensor& g, DType dtype,
                              const CrossEntropyOptions& options) {
  const Call call(Op::cross_entropy_backward, {logits, labels, contiguous(g)});
  const Tensor gradient = empty(logits.shape(), dtype, logits.device());
  run_cross_entropy(logits, labels, options, {.order = 1, .g = rows_of(call[2]), .per_class = rows_of(gradient)});
  return call.record(gradient, keep::inputs,
                     [options](const Backward& b) { return cross_entropy_second_derivative(b, options); });
}

/// The nodes from `edge` back over any views, up to the first that is none.
std::vector<Node*> back_over_views(const Edge& edge) {
  std::vector<Node*> nodes = {edge.node.get()};
  while (nodes.back() != nullptr && (nodes.back()->op == Op::reshape || nodes.back()->op == Op::permute)) {
    nodes.push_back(nodes.back()->inputs[0].node.get());
  }
  return nodes;
}

/// Marks the head that made FP16 logits of many classes, most of which are all but impossible.
bool mark_long_tail(const Tensor& logits) {
  const bool has_bf16 = logits.device().is_cpu() || logits.device().is_native(bfloat16);
  if (logits.dtype() != float16 || logits.size(1) < 4096 || !has_bf16 || !is_recorded({&logits, 1})) return false;
  std::vector<Node*> nodes = back_over_views(logits.impl().edge);
  const Node& head = *nodes.back();
  if (head.op != Op::linear && head.op != Op::matmul) return false;
  if (const std::vector<Node*> weight = back_over_views(head.inputs[1]);
      weight.back() != nullptr && weight.back()->op == Op::cast) {
    nodes.insert(nodes.end(), weight.begin(), weight.end());
  }
  for (Node* node : nodes) node->has_long_tail = true;
  return true;
}

/// A loss for each row, in FP32 or wider.
Tensor row_losses(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  const Call call(Op::cross_entropy, {contiguous(logits), contiguous(labels)});
  const Tensor losses = empty(labels.shape(), widened(logits.dtype()), logits.device());
  run_cross_entropy(call[0], call[1], options, {.per_row = rows_of(losses)});
  return call.record(losses, keep::x0 | keep::x1,
                     [options, has_long_tail = mark_long_tail(call[0])](const Backward& b) -> Gradients {
                       const Tensor x = b.x(0);
                       return {cross_entropy_backward(
                           x, b.x(1), b.dy(), has_long_tail && context().recording ? bfloat16 : x.dtype(), options)};
                     });
}

void require_class_weights(const Tensor& weight, std::int64_t classes) {
  require(weight.shape() == Shape{classes}, "cross_entropy: {0} classes need a .weight of shape ({0}), got {1}",
          classes, weight.shape());
}

/// That of each row's class, or 0 where it is ignored.
Tensor label_weights(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  require_class_weights(options.weight, logits.size(1));
  const Tensor ignored = labels == options.ignore_index;
  const Tensor weights = cast(options.weight, widened(logits.dtype()));
  return where(ignored, 0, index_select(weights, 0, where(ignored, 0, labels)));
}

// Smoothing spreads a share of each label over all classes, and there each class has its own weight.
Tensor weighted_losses(const Tensor& logits, const Tensor& labels, const Tensor& weights,
                       const CrossEntropyOptions& options) {
  const double s = options.label_smoothing;
  Tensor own = weights * row_losses(logits, labels, {options.ignore_index});
  if (s == 0) return own;
  const Tensor spread = -mean(options.weight * log_softmax(cast(logits, widened(logits.dtype())), 1), 1);
  return (1 - s) * own + s * where(labels == options.ignore_index, 0, spread);
}

// A class of probability 0 adds nothing, even if its logit is masked with -inf.
Tensor soft_losses(const Tensor& logits, const Tensor& probabilities, std::int64_t dim,
                   const CrossEntropyOptions& options) {
  const std::int64_t classes = logits.size(dim);
  Tensor target = cast(probabilities, logits.dtype());
  if (const double s = options.label_smoothing; s > 0) target = (1 - s) * target + s / static_cast<double>(classes);
  if (options.weight.defined()) {
    require_class_weights(options.weight, classes);
    target = target * laid_along(options.weight, dim, logits.dim());
  }
  const Tensor log_p = log_softmax(logits, dim);
  return -sum(target * where((target == 0) & (log_p == -INFINITY), 0, log_p), dim);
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
  const Call call(Op::cross_entropy, {logits, labels, options.weight}, {.optional_from = 2, .kernel_widens = true});
  call.require_floating();
  const bool has_probabilities = is_floating(labels.dtype()) && labels.shape() == logits.shape();
  require(labels.dtype() == int64 || labels.dtype() == uint8 || has_probabilities,
          "cross_entropy: labels must be class numbers of dtype int64, or probabilities in the logits' shape {}, got "
          "{} of shape {}. Convert them with hs::cast.",
          logits.shape(), labels.dtype(), labels.shape());
  require_fraction("cross_entropy", "label_smoothing", options.label_smoothing);
  const std::int64_t class_dim = logits.dim() > 1 ? 1 : 0;
  require(logits.dim() > 0 && logits.size(class_dim) > 0, "cross_entropy: needs logits (N, C, ...), got {}",
          logits.shape());
  if (has_probabilities) {
    const Tensor losses = soft_losses(cast(logits, widened(call.dtype())), labels, class_dim, options);
    return cast(reduce_losses(losses, options.reduction), call.dtype());
  }
  Shape expected = logits.shape();
  expected.erase(class_dim);
  require(labels.shape() == expected, "cross_entropy: logits of shape {} need labels of shape {}, got {}",
          logits.shape(), expected, labels.shape());

  Tensor classes_last = call[0];
  for (std::int64_t d = class_dim; d + 1 < logits.dim(); ++d) classes_last = transpose(classes_last, d, d + 1);
  const Tensor flat_labels = flatten(cast(detach(labels), int64));
  const Tensor rows = reshape(classes_last, {labels.numel(), logits.size(class_dim)});
  const Tensor counts = options.weight.defined() ? label_weights(rows, flat_labels, options) : Tensor();
  const Tensor losses =
      counts.defined() ? weighted_losses(rows, flat_labels, counts, options) : row_losses(rows, flat_labels, options);
  if (options.reduction != Reduction::mean) {
    return cast(reduce_losses(reshape(losses, expected), options.reduction), call.dtype());
  }
  if (!counts.defined()) return cast(sum(losses) / maximum(sum(flat_labels != options.ignore_index), 1), call.dtype());
  const Tensor total = sum(counts);
  return cast(sum(losses) / where(total == 0, 1, total), call.dtype());
}

}  // namespace halfstep
