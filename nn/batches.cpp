#include "halfstep/nn/batches.h"

#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/check.h"

namespace halfstep::nn {

Batches::Batches(Tensor inputs, Tensor targets, const BatchOptions& options)
    : inputs_(std::move(inputs)), targets_(std::move(targets)), options_(options) {
  require(options.size > 0, "batches: .size must be above 0, got {}", options.size);
  require(inputs_.dim() > 0 && targets_.dim() > 0 && inputs_.size(0) == targets_.size(0),
          "batches: inputs and targets must have the same first size, got {} and {}", inputs_.shape(),
          targets_.shape());
  if (options.shuffle) order_ = randperm(inputs_.size(0), {.device = inputs_.device()});
}

std::int64_t Batches::size() const {
  const bool has_short_one = !options_.drop_last && inputs_.size(0) % options_.size != 0;
  return inputs_.size(0) / options_.size + (has_short_one ? 1 : 0);
}

std::pair<Tensor, Tensor> Batches::operator[](std::int64_t index) const {
  require(index >= 0 && index < size(), "batches: there are {}, so there is no batch {}", size(), index);
  const auto own_rows = [&](const Tensor& all) {
    return slice(all, 0, index * options_.size, (index + 1) * options_.size);
  };
  const auto batch_of = [&](const Tensor& all) {
    const Tensor batch = order_.defined() ? index_select(all, 0, to(own_rows(order_), all.device())) : own_rows(all);
    return to(batch, options_.device.value_or(all.device()));
  };
  return {batch_of(inputs_), batch_of(targets_)};
}

}  // namespace halfstep::nn
