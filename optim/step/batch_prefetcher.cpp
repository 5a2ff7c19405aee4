#include "halfstep/optim/step/batch_prefetcher.h"

#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/core/layout.h"

namespace halfstep::detail {

std::vector<Tensor> BatchPrefetcher::bring(const std::vector<Tensor>& batch, Device device) {
  std::vector<std::shared_ptr<Storage>>& buffers = sets_[turn_++ % 2];
  buffers.resize(batch.size());
  std::vector<Tensor> arrived;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const Tensor dense =
        device.is_cpu() || is_dense(batch[i].shape(), batch[i].strides()) ? batch[i] : contiguous(batch[i]);
    if (device.is_cpu() || !dense.device().is_cpu()) {
      arrived.push_back(to(dense, device));
      continue;
    }
    if (!buffers[i] || buffers[i]->bytes() < bytes_of(dense) || buffers[i]->device() != device) {
      buffers[i] = std::make_shared<Storage>(device, bytes_of(dense));
      synchronize(device);  // Work that has been launched may still use the block's earlier contents.
    }
    buffers[i]->mark_written();
    kernels::backend(device).copy_ahead(buffers[i]->data(), dense.data(), bytes_of(dense));
    arrived.emplace_back(TensorImpl{buffers[i], dense.dtype(), dense.shape(), dense.strides()});
  }
  return arrived;
}

}  // namespace halfstep::detail
