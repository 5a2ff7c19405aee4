#include "halfstep/apps/train/dataset.h"

#include <algorithm>

#include "halfstep/apps/train/data_loader.h"
#include "halfstep/apps/train/run/checksum.h"
#include "halfstep/autograd/ops/indexing.h"
#include "halfstep/core/check.h"

namespace halfstep::train {

Dataset rows_of(const std::vector<Tensor>& tensors) {
  require(!tensors.empty(), "rows_of: needs at least one tensor");
  Checksum checksum;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    require(tensors[i].dim() > 0, "rows_of: tensor {} is a scalar, and has no rows", i);
    require(tensors[i].size(0) == tensors[0].size(0),
            "rows_of: the tensors differ in length: tensor 0 has {} rows, and tensor {} has {}", tensors[0].size(0), i,
            tensors[i].size(0));
    checksum.add(tensors[i]);
  }
  const auto load = [tensors](const Examples& examples, std::int64_t /*epoch*/) {
    Batch batch;
    for (const Tensor& rows : tensors) {
      const Tensor chosen = tensor(examples, {std::ssize(examples)}, {.device = rows.device()});
      batch.push_back(index_select(detach(rows), 0, chosen));
    }
    return batch;
  };
  return {.size = tensors[0].size(0), .load = load, .fingerprint = fmt::format("{:016x}", checksum.value())};
}

Split hold_out(std::int64_t count, std::uint64_t seed) {
  require(count >= 2, "hold_out: needs two examples or more, got {}", count);
  const Examples order = seeded_order(count, seed, 0);
  const auto border = order.begin() + std::max<std::int64_t>(count / 10, 1);
  Split split{{border, order.end()}, {order.begin(), border}};
  std::ranges::sort(split.train);
  return split;
}

}  // namespace halfstep::train
