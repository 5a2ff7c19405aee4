#pragma once

#include <array>
#include <memory>
#include <vector>

#include "halfstep/core/tensor.h"

namespace halfstep::detail {

inline std::size_t bytes_of(const Tensor& dense) { return dense.numel() * size_of(dense.dtype()); }

/// Brings batches to a GPU on its copy stream, ahead of their steps. Two sets of buffers take turns, so the step that
/// read the batch before last must have been waited for.
class BatchPrefetcher {
 public:
  /// The results are dense.
  std::vector<Tensor> bring(const std::vector<Tensor>& batch, Device device);

 private:
  std::array<std::vector<std::shared_ptr<Storage>>, 2> sets_;
  std::size_t turn_ = 0;
};

}  // namespace halfstep::detail
