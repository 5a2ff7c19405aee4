#include "halfstep/apps/train/dataset.h"

#include <algorithm>
#include <map>

#include "halfstep/apps/train/data_loader.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/checksum.h"

namespace halfstep::train {

Dataset rows_of(const std::vector<Tensor>& tensors) {
  require(!tensors.empty(), "rows_of: needs at least one tensor");
  detail::Checksum checksum;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    require(tensors[i].dim() > 0, "rows_of: tensor {} is a scalar, and has no rows", i);
    require(tensors[i].size(0) == tensors[0].size(0),
            "rows_of: the tensors differ in length: tensor 0 has {} rows, and tensor {} has {}", tensors[0].size(0), i,
            tensors[i].size(0));
    std::string bytes(tensors[i].numel() * size_of(tensors[i].dtype()), '\0');
    tensors[i].copy_to_host(bytes.data(), tensors[i].dtype());
    checksum.add(to_string(tensors[i].shape()));
    checksum.add(bytes);
  }
  const auto load = [tensors](const Examples& examples, std::int64_t /*epoch*/) {
    Batch batch;
    for (const Tensor& rows : tensors) {
      const Tensor chosen = tensor(examples, {std::ssize(examples)}, {.device = rows.device()});
      batch.push_back(index_select(detach(rows), 0, chosen));
    }
    return batch;
  };
  return {.size = tensors[0].size(0), .load = load, .fingerprint = checksum.hex()};
}

std::int64_t in_batches(std::int64_t total, std::int64_t size,
                        const std::function<void(std::int64_t first, std::int64_t count)>& use) {
  require(size > 0, "in_batches: the size must be above 0, got {}", size);
  for (std::int64_t first = 0; first < total;) {
    const std::int64_t count = std::min(size, total - first);
    try {
      use(first, count);
      first += count;
    } catch (const OutOfMemory&) {
      if (count == 1) throw;
      size = (count + 1) / 2;
    }
  }
  return size;
}

Split hold_out(std::int64_t count, std::uint64_t seed) {
  require(count >= 2, "hold_out: needs two examples or more, got {}", count);
  const Examples order = seeded_order(count, seed, 0);
  const auto border = order.begin() + std::max<std::int64_t>(count / 10, 1);
  Split split{{border, order.end()}, {order.begin(), border}};
  std::ranges::sort(split.train);
  return split;
}

Split hold_out_by_class(const std::vector<std::int64_t>& labels, std::uint64_t seed) {
  std::map<std::int64_t, Examples> classes;
  for (const std::int64_t i : seeded_order(std::ssize(labels), seed, 0)) classes[labels[i]].push_back(i);
  Split split;
  for (const auto& [label, members] : classes) {
    const std::int64_t count = std::ssize(members);
    const auto border = members.begin() + (count < 2 ? 0 : std::max<std::int64_t>((count + 5) / 10, 1));
    split.validation.insert(split.validation.end(), members.begin(), border);
    split.train.insert(split.train.end(), border, members.end());
  }
  std::ranges::sort(split.train);
  return split;
}

}  // namespace halfstep::train
