#include "halfstep/autograd/checkpoint.h"
#include "halfstep/autograd/context.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/autograd/ops/nn/losses.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/check.h"

namespace halfstep {

Tensor chunked_cross_entropy(const std::function<Tensor(const Tensor&)>& head, const Tensor& features,
                             const Tensor& labels, const CrossEntropyOptions& options, const ChunkOptions& chunks) {
  require_positive("chunked_cross_entropy", "rows", static_cast<double>(chunks.rows));
  require(features.dim() > 0 && Shape(features.shape().begin(), features.shape().end() - 1) == labels.shape() &&
              !is_floating(labels.dtype()),
          "chunked_cross_entropy: features (..., D) need integer labels (...), got {} and {} of shape {}",
          features.shape(), labels.dtype(), labels.shape());
  const std::int64_t count = labels.numel();
  const Tensor rows = reshape(features, {count, features.size(-1)});
  const Tensor wanted = reshape(cast(labels, int64), {count});
  const bool is_reduced = options.reduction == Reduction::mean || options.reduction == Reduction::sum;
  if (count <= chunks.rows && is_reduced) return cross_entropy(head(rows), wanted, options);

  CrossEntropyOptions of_each = options;
  of_each.reduction = Reduction::none;
  const auto losses_of = [head, of_each](const Tensor& x, const Tensor& y) {
    return cross_entropy(head(x), y, of_each);
  };
  std::vector<Tensor> parts;
  for (std::int64_t first = 0; first == 0 || first < count; first += chunks.rows) {
    const std::int64_t length = std::min(chunks.rows, count - first);
    const Tensor x = narrow(rows, 0, first, length);
    const Tensor y = narrow(wanted, 0, first, length);
    const bool is_last = first + length == count;  // The backward pass begins with it, so nothing would be gained.
    parts.push_back(chunks.recompute && !is_last ? checkpoint(losses_of, x, y) : losses_of(x, y));
  }
  const DType dtype = parts[0].dtype();
  const Tensor losses = cast(reshape(cat(parts), labels.shape()), detail::widened(dtype));
  detail::Context without_casts = detail::context();  // At O2 a sum would be rounded to 16 bits.
  without_casts.cast_hook = nullptr;
  const detail::ContextGuard guard(without_casts);
  if (options.reduction != Reduction::mean) return cast(detail::reduce_losses(losses, options.reduction), dtype);
  const Tensor counts = wanted != options.ignore_index;
  const Tensor total = options.weight.defined()
                           ? sum(where(counts, index_select(options.weight, 0, where(counts, wanted, 0)), 0))
                           : sum(counts);
  return cast(sum(losses) / where(total == 0, 1, total), dtype);
}

}  // namespace halfstep
