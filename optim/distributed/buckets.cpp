#include "halfstep/optim/distributed/buckets.h"

#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/distributed/process_group.h"

namespace halfstep::detail {

Buckets::Buckets(const optim::World& world, const std::vector<Tensor>& parameters)
    : ranks_(world.size()), collectives_(&world.group()->collectives(parameters[0].device())) {
  constexpr std::int64_t bucket_elements = 4 << 20;
  constexpr std::int64_t alignment = 16;  // For the update's vector loads.
  const Device device = parameters[0].device();
  const auto room_for = [&](std::size_t i) { return kernels::ceil_div(parameters[i].numel(), alignment) * alignment; };

  for (std::size_t first = 0, end = 0; first < parameters.size(); first = end) {
    const DType dtype = widened(parameters[first].dtype());
    std::int64_t size = room_for(end++);
    while (end < parameters.size() && size + room_for(end) <= bucket_elements &&
           widened(parameters[end].dtype()) == dtype) {
      size += room_for(end++);
    }
    const Tensor bucket = counted_as(&MemoryUse::gradients, zeros_with_strides({size}, dtype, device));
    std::int64_t offset = 0;
    for (std::size_t i = first; i < end; offset += room_for(i++)) {
      const Tensor& p = parameters[i];
      require(p.device() == device, "distribute: the parameters must be on one device, got {} and {}", device,
              p.device());
      places_.push_back({buckets_.size(), alias(bucket, p.shape(), gradient_strides(p.impl().edge), offset)});
    }
    buckets_.push_back(bucket);
    missing_.push_back(end - first);
  }
}

void Buckets::mark_filled(std::size_t index) {
  --missing_[places_[index].bucket];
  while (sent_ < buckets_.size() && missing_[sent_] == 0) collectives_->start_sum(flat_of(buckets_[sent_++]));
  collectives_->advance();
}

void Buckets::finish() {
  collectives_->finish_sums();
  scale_all(buckets_, full({}, 1.0 / ranks_, {.dtype = float64, .device = buckets_[0].device()}));
}

}  // namespace halfstep::detail
